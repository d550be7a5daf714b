// RUN: dsx-opt --dsx-verify-pipeline --split-input-file --verify-diagnostics %s

// A sound schedule.
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.schedule {rank = 0, idle_percent = 0, timeline = "",
              steps = "F0.0 >F0.0 F0.1 >F0.1 <B1.0 B0.0 <B1.1 B0.1"}
dsx.schedule {rank = 1, idle_percent = 0, timeline = "",
              steps = "<F0.0 F1.0 <F0.1 B1.0 >B1.0 F1.1 B1.1 >B1.1"}

// -----

// The same with two sends swapped.
// expected-error @+1 {{rank 0 would send the forward of stage 0 on micro-batch 1 where rank 1 expects}}
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.schedule {rank = 0, idle_percent = 0, timeline = "",
              steps = "F0.0 F0.1 >F0.1 >F0.0 <B1.0 B0.0 <B1.1 B0.1"}
dsx.schedule {rank = 1, idle_percent = 0, timeline = "",
              steps = "<F0.0 F1.0 <F0.1 B1.0 >B1.0 F1.1 B1.1 >B1.1"}

// -----

// Both ranks send at once, which ends only if sends do not block.
// expected-error @+1 {{the schedule deadlocks}}
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.schedule {rank = 0, idle_percent = 0, timeline = "",
              steps = "F0.0 >F0.0 F0.1 >F0.1 <B1.0 B0.0 <B1.1 B0.1"}
dsx.schedule {rank = 1, idle_percent = 0, timeline = "",
              steps = "<F0.0 F1.0 B1.0 >B1.0 <F0.1 F1.1 B1.1 >B1.1"}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.func @forward0 {
  %x = dsx.input {index = 0} : f32[8]
  // expected-error @+1 {{has no dsx.receive in the neighbouring stage}}
  dsx.send %x {index = 0} : f32[8]
}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.func @forward1 {
  // expected-error @+1 {{has no dsx.send in the neighbouring stage}}
  %x = dsx.receive {index = 0} : f32[8]
}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.func @forward0 {
  %x = dsx.input {index = 0} : f32[8]
  dsx.send %x {index = 0} : f32[8]
}
dsx.func @forward1 {
  // expected-error @+1 {{needs a result of type f32[8], not f32[4]}}
  %x = dsx.receive {index = 0} : f32[4]
}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.parameter @w : f32[64]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>, stages = array<i64: 0>} : f32[64]
dsx.func @forward1 {
  // expected-error @+1 {{uses @b, which its rank lacks}}
  %b = dsx.read @b : f32[64]
}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.parameter @w : f32[64]
dsx.bucket @b {accumulated, members = [@w], offsets = array<i64: 0>, stages = array<i64: 0, 1>} : f32[64]
dsx.func @backward0 {
  %g = dsx.cotangent {index = 0} : f32[64]
  // expected-error @+1 {{accumulates gradients that rank 0 never reduces}}
  dsx.accumulate_local @w %g {bucket = @b} : f32[64]
}

// -----

module attributes {dsx.mesh = #dsx.mesh<pp = 2>} {
// Two stages start with different ones of the buckets that they share.
// expected-error @+1 {{rank 0 would start dsx.all_reduce of @a where rank 1 starts dsx.all_reduce of @b}}
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.parameter @v : f32[64]
dsx.parameter @w : f32[64]
dsx.bucket @a {accumulated, members = [@v], offsets = array<i64: 0>, stages = array<i64: 0, 1>} : f32[64]
dsx.bucket @b {accumulated, members = [@w], offsets = array<i64: 0>, stages = array<i64: 0, 1>} : f32[64]
dsx.func @reduce0 {
  %a = dsx.deferred @a : f32[64]{pp: partial}
  %0 = dsx.all_reduce %a {axis = "pp", among = array<i64: 0, 1>} : (f32[64]{pp: partial}) -> token<f32[64]>
}
dsx.func @reduce1 {
  %b = dsx.deferred @b : f32[64]{pp: partial}
  %0 = dsx.all_reduce %b {axis = "pp", among = array<i64: 0, 1>} : (f32[64]{pp: partial}) -> token<f32[64]>
}
}
