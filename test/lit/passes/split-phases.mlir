// RUN: dsx-opt --dsx-split-phases --split-input-file %s | FileCheck %s

// The backward needs three tensors that all follow from the product.
// CHECK-LABEL: dsx.func @forward
// CHECK:      %[[M:.*]] = dsx.matmul
// CHECK-NEXT: dsx.save %[[M]] {index = 0}
// CHECK-NOT:  dsx.save
// CHECK-LABEL: dsx.func @backward
// CHECK:      %saved0 = dsx.saved {index = 0}
// CHECK-NEXT: dsx.tanh %saved0
// CHECK:      dsx.random {stream = 0}
// CHECK-NOT:  dsx.matmul
dsx.func @step {
  %x = dsx.input {index = 0} : f32[4, 4]
  %m = dsx.matmul %x, %x : f32[4, 4]
  %a = dsx.tanh %m : f32[4, 4]
  %b = dsx.exp %m : f32[4, 4]
  %r = dsx.random {stream = 0} : f32[4, 4]
  %y = dsx.mul %b, %r : f32[4, 4]
  dsx.output %y {index = 0} : f32[4, 4]
  %dy = dsx.cotangent {index = 0} : f32[4, 4]
  %c = dsx.mul %dy, %a : f32[4, 4]
  %d = dsx.mul %c, %b : f32[4, 4]
  %e = dsx.mul %d, %y : f32[4, 4]
  dsx.input_grad %e {index = 0} : f32[4, 4]
}

// -----

// An input that the forward overwrites cannot be read again.
// CHECK-LABEL: dsx.func @forward
// CHECK:      dsx.save %old
// CHECK-LABEL: dsx.func @backward
// CHECK-NOT:  dsx.input {
// CHECK:      dsx.mul %cotangent, %saved0
dsx.func @step {
  %x = dsx.input {index = 0} : f32[4]
  %old = dsx.input {index = 1, name = "old", shared} : f32[4]
  %y = dsx.mul %x, %old : f32[4]
  dsx.assign %x {index = 1} : f32[4]
  dsx.output %y {index = 0} : f32[4]
  %dy = dsx.cotangent {index = 0} : f32[4]
  %dx = dsx.mul %dy, %old : f32[4]
  dsx.input_grad %dx {index = 0} : f32[4]
}

// -----

// A residual sum is saved, although its 16-bit term would take less room.
// CHECK-LABEL: dsx.func @forward
// CHECK:      %[[SUM:.*]] = dsx.add
// CHECK-NEXT: dsx.save %[[SUM]]
// CHECK-NOT:  dsx.save
// CHECK-LABEL: dsx.func @backward
dsx.func @step {
  %x = dsx.input {index = 0} : f32[4, 4]
  %n = dsx.cast %x : (f32[4, 4]) -> bf16[4, 4]
  %m = dsx.matmul %n, %n : bf16[4, 4]
  %w = dsx.cast %m : (bf16[4, 4]) -> f32[4, 4]
  %y = dsx.add %x, %w : f32[4, 4]
  dsx.output %y {index = 0} : f32[4, 4]
  %dy = dsx.cotangent {index = 0} : f32[4, 4]
  %dx = dsx.mul %dy, %y : f32[4, 4]
  dsx.input_grad %dx {index = 0} : f32[4, 4]
}
