// RUN: dsx-opt --dsx-delay-weight-grads %s | FileCheck %s

dsx.parameter @v : f32[4, 4]
dsx.parameter @w : f32[4, 4]
dsx.bucket @a {members = [@v], offsets = array<i64: 0>} : f32[16]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]

// The gradient of @w waits until the backward of the tanh has read it too, and
// takes its transpose along. That of @v is the first matmul, and stays.
// CHECK:      %[[H:.*]] = dsx.tanh
// CHECK:      dsx.pack @a
// CHECK-NEXT: dsx.weight @w
// CHECK-NEXT: dsx.matmul
// CHECK-NEXT: dsx.mul %{{.*}}, %[[H]]
// CHECK-NEXT: dsx.transpose %[[H]]
// CHECK-NEXT: dsx.matmul
// CHECK-NEXT: dsx.pack @b
// CHECK-NEXT: dsx.matmul
dsx.func @backward {
  %dy = dsx.cotangent {index = 0} : f32[4, 4]
  %x = dsx.saved {index = 0} : f32[4, 4]
  %h = dsx.tanh %x : f32[4, 4]
  %dv = dsx.matmul %h, %dy : f32[4, 4]
  %p = dsx.pack @a %dv {members = [@v]} : (f32[4, 4]) -> f32[16]
  %ht = dsx.transpose %h {permutation = array<i64: 1, 0>} : f32[4, 4]
  %dw = dsx.matmul %ht, %dy : f32[4, 4]
  %q = dsx.pack @b %dw {members = [@w]} : (f32[4, 4]) -> f32[16]
  %w = dsx.weight @w : f32[4, 4]
  %dh = dsx.matmul %dy, %w : f32[4, 4]
  %dx = dsx.mul %dh, %h : f32[4, 4]
  %dz = dsx.matmul %dx, %w : f32[4, 4]
  dsx.input_grad %dz {index = 0} : f32[4, 4]
}
