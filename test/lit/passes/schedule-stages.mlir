// RUN: dsx-opt --dsx-schedule-stages=microbatches=3 --dsx-verify-pipeline --split-input-file %s | FileCheck %s

// With equal costs a rank idles for 1 part in 4. The first holds two
// micro-batches at a time, and the last one.
// CHECK:      dsx.schedule {idle_percent = 25 : i64, rank = 0
// CHECK-SAME:   "F0.0 >F0.0 F0.1 >F0.1 <B1.0 B0.0 F0.2 >F0.2 <B1.1 B0.1 <B1.2 B0.2"
// CHECK-NEXT: dsx.schedule {idle_percent = 25 : i64, rank = 1
// CHECK-SAME:   "<F0.0 F1.0 <F0.1 B1.0 >B1.0 F1.1 B1.1 <F0.2 >B1.1 F1.2 B1.2 >B1.2"
dsx.pipeline {fixed, schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"],
              nanoseconds = array<i64: 10, 20, 0, 0, 10, 20, 0, 0>}

// -----

// GPipe holds all three.
// CHECK:      dsx.schedule {idle_percent = 25 : i64, rank = 0
// CHECK-SAME:   F0.2 >F0.2 {{.*}}B0.0
dsx.pipeline {fixed, schedule = "gpipe", ranks = array<i64: 0, 1>, starts = ["a", "b"],
              nanoseconds = array<i64: 10, 20, 0, 0, 10, 20, 0, 0>}

// -----

// Weight gradients fill the gaps: 1 part in 10 is left.
// CHECK:      dsx.schedule {idle_percent = 10 : i64, {{.*}} W0.2"
dsx.pipeline {fixed, schedule = "zb", ranks = array<i64: 0, 1>, starts = ["a", "b"],
              nanoseconds = array<i64: 10, 10, 10, 0, 10, 10, 10, 0>}

// -----

// Stages without backwards get a schedule of forwards, from their own estimates.
// CHECK:      dsx.pipeline {nanoseconds = array<i64: {{[1-9][0-9]*}}, 0, 0, {{[1-9][0-9]*}}, 0, 0, 0, 0>
// CHECK-NEXT: steps = "F0.0 >F0.0 F0.1 >F0.1 F0.2 >F0.2"
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.func @forward0 {
  %x = dsx.input {index = 0} : f32[8]
  %y = dsx.exp %x : f32[8]
  dsx.send %y {index = 0} : f32[8]
}
dsx.func @forward1 {
  %y = dsx.receive {index = 0} : f32[8]
  dsx.output %y {index = 0} : f32[8]
}
