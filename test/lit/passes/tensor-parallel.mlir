// RUN: dsx-opt --dsx-tensor-parallel --split-input-file --verify-diagnostics %s | FileCheck %s

// Columns and then rows need one collective, and only rank 0 adds the bias.
// CHECK:     dsx.parameter @up {splits = [#dsx.split<tp = 2, dim 1, [2 of 8]>]}
// CHECK:     dsx.parameter @down {splits = [#dsx.split<tp = 2, dim 0, [2 of 8]>]}
// CHECK:     dsx.parameter @bias : f32[4]
// CHECK-NOT: dsx.reshard
// CHECK:     %[[A:.*]] = dsx.tanh {{.*}} : f32[s0, 8]{tp: varying}
// CHECK-DAG: %[[PLACE:.*]] = dsx.constant {value = #dsx.size<tp>}
// CHECK-DAG: %[[ZERO:.*]] = dsx.constant {value = 0}
// CHECK-DAG: %[[FIRST:.*]] = dsx.eq %[[PLACE]], %[[ZERO]]
// CHECK-DAG: %[[NONE:.*]] = dsx.constant {value = 0.0}
// CHECK:     %[[BIAS:.*]] = dsx.select %[[FIRST]], %bias, %[[NONE]]
// CHECK:     %[[TERM:.*]] = dsx.matmul %[[A]], %down, %[[BIAS]] {{.*}} -> f32[s0, 4]{tp: partial}
// CHECK:     %[[Y:.*]] = dsx.reshard %[[TERM]] {axis = "tp", sums}
// CHECK:     dsx.output %[[Y]]
dsx.parameter @up : f32[4, 16]
dsx.parameter @down : f32[16, 4]
dsx.parameter @bias : f32[4]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %up = dsx.weight @up : f32[4, 16]
  %h = dsx.matmul %x, %up : (f32[s0, 4], f32[4, 16]) -> f32[s0, 16]
  %a = dsx.tanh %h : f32[s0, 16]
  %down = dsx.weight @down : f32[16, 4]
  %bias = dsx.weight @bias : f32[4]
  %y = dsx.matmul %a, %down, %bias : (f32[s0, 16], f32[16, 4], f32[4]) -> f32[s0, 4]
  dsx.output %y {index = 0} : f32[s0, 4]
}

// -----

// Of a fused projection each rank gets some queries, with their keys and values.
// CHECK:     dsx.parameter @qkv {splits = [#dsx.split<tp = 2, dim 1, [2 of 16, 2 of 4, 2 of 4]>]}
// CHECK-NOT: dsx.reshard
// CHECK:     dsx.attention {{.*}} -> f32[1, 4, s0, 4]{tp: varying}
dsx.parameter @qkv : f32[4, 48]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %w = dsx.weight @qkv : f32[4, 48]
  %all = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 48]) -> f32[s0, 48]
  %rows = dsx.reshape %all : (f32[s0, 48]) -> f32[1, s0, 12, 4]
  %heads = dsx.transpose %rows {permutation = array<i64: 0, 2, 1, 3>} : (f32[1, s0, 12, 4]) -> f32[1, 12, s0, 4]
  %q = dsx.slice %heads {dim = 1, start = #dsx.size<0>} : (f32[1, 12, s0, 4]) -> f32[1, 8, s0, 4]
  %k = dsx.slice %heads {dim = 1, start = #dsx.size<8>} : (f32[1, 12, s0, 4]) -> f32[1, 2, s0, 4]
  %v = dsx.slice %heads {dim = 1, start = #dsx.size<10>} : (f32[1, 12, s0, 4]) -> f32[1, 2, s0, 4]
  %y, %lse = dsx.attention %q, %k, %v {scale = 1.0}
      : (f32[1, 8, s0, 4], f32[1, 2, s0, 4], f32[1, 2, s0, 4]) -> f32[1, 8, s0, 4], f32[1, 8, s0]
  dsx.output %y {index = 0} : f32[1, 8, s0, 4]
}

// -----

// Each rank computes its own columns of an outer product of inputs, as of a
// rotary embedding's angles, and all of it where that is needed too.
// CHECK:     dsx.parameter @gate {splits =
// CHECK-NOT: dsx.reshard
// CHECK:     dsx.output {{.*}} {index = 0} : f32[s0, 16]
dsx.parameter @gate : f32[4, 16]
dsx.parameter @out : f32[16, 4]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %positions = dsx.input {index = 1} : f32[s0, 1]
  %rates = dsx.input {index = 2} : f32[1, 16]
  %angles = dsx.matmul %positions, %rates : (f32[s0, 1], f32[1, 16]) -> f32[s0, 16]
  %gate = dsx.weight @gate : f32[4, 16]
  %h = dsx.matmul %x, %gate : (f32[s0, 4], f32[4, 16]) -> f32[s0, 16]
  %turned = dsx.mul %h, %angles : f32[s0, 16]
  dsx.output %angles {index = 0} : f32[s0, 16]
  %out = dsx.weight @out : f32[16, 4]
  %y = dsx.matmul %turned, %out : (f32[s0, 16], f32[16, 4]) -> f32[s0, 4]
  dsx.output %y {index = 1} : f32[s0, 4]
}

// -----

// expected-error @unknown {{tp=2 finds nothing to split}}
dsx.parameter @w : f32[8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 8]
  %w = dsx.weight @w : f32[8]
  %y = dsx.mul %x, %w : (f32[s0, 8], f32[8]) -> f32[s0, 8]
  dsx.output %y {index = 0} : f32[s0, 8]
}
