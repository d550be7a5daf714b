// RUN: dsx-opt --dsx-sum-columns-by-rows --dsx-fuse %s | FileCheck %s

// One kernel reads both operands, and a second adds up its partial sums.
// CHECK-LABEL: @backward
// CHECK:       dsx.fusion
// CHECK:         dsx.partial_sums {{.*}} -> f32[min({{.*}}), 64]
// CHECK:         dsx.reduce {{.*}} -> f32[s0, 1]
// CHECK:       dsx.fusion
// CHECK-NEXT:    dsx.reduce {{.*}} -> f32[1, 64]
// CHECK-NOT:   dsx.fusion
dsx.func @backward {
  %x = dsx.input {index = 0} : f32[s0, 64]
  %dy = dsx.cotangent {index = 0} : f32[s0, 64]
  %p = dsx.mul %x, %dy : f32[s0, 64]
  %dw = dsx.reduce %p {dims = array<i64: 0>, kind = "sum"} : (f32[s0, 64]) -> f32[1, 64]
  %r = dsx.reduce %p {dims = array<i64: 1>, kind = "sum"} : (f32[s0, 64]) -> f32[s0, 1]
  %dx = dsx.mul %r, %x : (f32[s0, 1], f32[s0, 64]) -> f32[s0, 64]
  dsx.input_grad %dx {index = 0} : f32[s0, 64]
  dsx.input_grad %dw {index = 1} : f32[1, 64]
}

// Nothing here goes by rows.
// CHECK-LABEL: @forward
// CHECK-NOT:   dsx.partial_sums
dsx.func @forward {
  %x = dsx.input {index = 0} : f32[s0, 64]
  %p = dsx.mul %x, %x : f32[s0, 64]
  %y = dsx.reduce %p {dims = array<i64: 0>, kind = "sum"} : (f32[s0, 64]) -> f32[1, 64]
  dsx.output %y {index = 0} : f32[1, 64]
}
