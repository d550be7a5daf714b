// RUN: dsx-opt --dsx-sequence-parallel --split-input-file --verify-diagnostics %s | FileCheck %s
// RUN: dsx-opt --dsx-sequence-parallel=ring --split-input-file --verify-diagnostics %s | FileCheck %s --check-prefix=RING

// The split reaches through a flattened batch, and only the output is gathered.
// CHECK:     dsx.mesh = #dsx.mesh<sp = 2>}
// CHECK:     dsx.parameter @w : f32[8, 8]
// CHECK:     dsx.attention {{.*}} spread = [#dsx.split<sp = 2, dim 2, [s1 of 1]>,
// CHECK-NOT: dsx.reshard
// CHECK:     %[[Z:.*]] = dsx.matmul {{.*}} -> f32[piece(s1, 2, sp)*s0, 8]{sp: varying}
// CHECK:     dsx.reshard %[[Z]] {{.*}} dim 0, [s1 of 1] times s0>} {{.*}} -> f32[s0*s1, 8]
// CHECK-NOT: dsx.reshard
// CHECK:     dsx.gradient @w {{.*}} : f32[8, 8]{sp: partial}
dsx.parameter @w : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 1, s1, 8]
  %y, %lse = dsx.attention %x, %x, %x {scale = 1.0}
      : (f32[s0, 1, s1, 8], f32[s0, 1, s1, 8], f32[s0, 1, s1, 8]) -> f32[s0, 1, s1, 8], f32[s0, 1, s1]
  %rows = dsx.reshape %y : (f32[s0, 1, s1, 8]) -> f32[s0*s1, 8]
  %w = dsx.weight @w : f32[8, 8]
  %z = dsx.matmul %rows, %w : (f32[s0*s1, 8], f32[8, 8]) -> f32[s0*s1, 8]
  dsx.output %z {index = 0} : f32[s0*s1, 8]
  %dz = dsx.cotangent {index = 0} : f32[s0*s1, 8]
  %t = dsx.transpose %rows {permutation = array<i64: 1, 0>} : (f32[s0*s1, 8]) -> f32[8, s0*s1]
  %dw = dsx.matmul %t, %dz : (f32[8, s0*s1], f32[s0*s1, 8]) -> f32[8, 8]
  dsx.gradient @w %dw : f32[8, 8]
}

// -----

// An op without a rule gets the whole tensor, and a remark says so.
// CHECK: dsx.remarks = ["mine::scan cannot be split over sp,
// CHECK-SAME: after gathering f32[1, 1, 6, 8]: model.py:9"]
// CHECK: %[[WHOLE:.*]] = dsx.reshard {{.*}} -> f32[1, 1, 6, 8]
// CHECK: dsx.aten %[[WHOLE]]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[1, 1, 6, 8]
  %y, %lse = dsx.attention %x, %x, %x {scale = 1.0}
      : (f32[1, 1, 6, 8], f32[1, 1, 6, 8], f32[1, 1, 6, 8]) -> f32[1, 1, 6, 8], f32[1, 1, 6]
  %z = dsx.aten %y {op = "mine::scan", args = [#dsx.operand<0>]} : f32[1, 1, 6, 8] loc("model.py":9:0)
  dsx.output %z {index = 0} : f32[1, 1, 6, 8]
}

// -----

// RING: dsx.remarks = ["causal attention may have more or fewer keys than queries,
dsx.func @step {
  %q = dsx.input {index = 0} : f32[1, 2, 6, 8]
  %k = dsx.input {index = 1} : f32[1, 2, 9, 8]
  %y, %lse = dsx.attention %q, %k, %k {scale = 1.0, causal}
      : (f32[1, 2, 6, 8], f32[1, 2, 9, 8], f32[1, 2, 9, 8]) -> f32[1, 2, 6, 8], f32[1, 2, 6]
  dsx.output %y {index = 0} : f32[1, 2, 6, 8]
}

// -----

// expected-error @unknown {{sp=2 finds nothing to split}}
dsx.parameter @w : f32[8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 8]
  %w = dsx.weight @w : f32[8]
  %y = dsx.mul %x, %w : (f32[s0, 8], f32[8]) -> f32[s0, 8]
  dsx.output %y {index = 0} : f32[s0, 8]
}
