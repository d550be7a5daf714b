// RUN: dsx-opt --dsx-chunk="rows=4 hints=8" --split-input-file %s | FileCheck %s

// The logits never exist whole. The losses are joined, and the weight's gradient
// adds up in place.
// CHECK-LABEL: dsx.func @forward
// CHECK:     %[[Z0:.*]] = dsx.matmul {{.*}} -> f32[floordiv(s0, 2), 32]
// CHECK:     %[[L0:[a-z_0-9]*]], {{.*}} = dsx.cross_entropy %[[Z0]]
// CHECK:     %[[W0:.*]] = dsx.matmul {{.*}} -> f32[4, 32]
// CHECK-NOT: f32[s0, 32]
// CHECK:     dsx.cross_entropy
// CHECK:     %[[W1:.*]] = dsx.matmul %{{.*}}, %{{.*}}, %[[W0]] :
// CHECK:     dsx.concat {{.*}} -> f32[1, s0]
// CHECK:     dsx.output %[[W1]]
dsx.func @forward {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %w = dsx.input {index = 1} : f32[4, 32]
  %t = dsx.input {index = 2} : i64[s0]
  %z = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 32]) -> f32[s0, 32]
  %l, %lse = dsx.cross_entropy %z, %t {ignore = -100} : (f32[s0, 32], i64[s0]) -> f32[s0], f32[s0]
  dsx.output %l {index = 0} : f32[s0]
  %xt = dsx.transpose %x {permutation = array<i64: 1, 0>} : (f32[s0, 4]) -> f32[4, s0]
  %dw = dsx.matmul %xt, %z : (f32[4, s0], f32[s0, 32]) -> f32[4, 32]
  dsx.output %dw {index = 1} : f32[4, 32]
}

// -----

// A wide value that is saved has to be whole.
// CHECK-LABEL: dsx.func @forward
// CHECK:     dsx.matmul {{.*}} -> f32[s0, 32]
// CHECK-NOT: dsx.matmul
dsx.func @forward {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %w = dsx.input {index = 1} : f32[4, 32]
  %z = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 32]) -> f32[s0, 32]
  dsx.save %z {index = 0} : f32[s0, 32]
}

// -----

// Attention goes by heads, with its projection. Dropout is told the first head.
// CHECK-LABEL: dsx.func @forward
// CHECK: dsx.matmul {{.*}} -> f32[s0, 2]
// CHECK: dsx.attention {{.*}} -> f32[1, 1, s0, 2]
// CHECK: dsx.matmul {{.*}} -> f32[s0, 2]
// CHECK: dsx.attention {{.*}}origin = [#dsx.size<0>, #dsx.size<1>,
dsx.func @forward {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %w = dsx.input {index = 1} : f32[4, 4]
  %p = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  %r = dsx.reshape %p : (f32[s0, 4]) -> f32[1, s0, 2, 2]
  %q = dsx.transpose %r {permutation = array<i64: 0, 2, 1, 3>} : (f32[1, s0, 2, 2]) -> f32[1, 2, s0, 2]
  %o, %lse = dsx.attention %q, %q, %q {scale = 1.0, dropout = 0.5, stream = 0}
      : (f32[1, 2, s0, 2], f32[1, 2, s0, 2], f32[1, 2, s0, 2]) -> f32[1, 2, s0, 2], f32[1, 2, s0]
  dsx.output %o {index = 0} : f32[1, 2, s0, 2]
}
