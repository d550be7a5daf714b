// DEFINE: %{split} = --dsx-bucket-state --dsx-split-phases --dsx-split-weight-grads
// RUN: dsx-opt --dsx-cut-stages=schedule=zb %{split} %s | FileCheck %s
// RUN: dsx-opt --dsx-cut-stages=schedule=1f1b %{split} %s | FileCheck %s --check-prefix=WHOLE

// The backward keeps the product that the first stage waits for.
// CHECK:      dsx.func @backward1
// CHECK-NOT:    dsx.matmul
// CHECK:        %[[DH:.*]] = dsx.matmul %cotangent
// CHECK-NEXT:   dsx.send %[[DH]] {index = 1}
// CHECK-NEXT: }
// CHECK-NEXT: dsx.func @weight_grad1
// CHECK:        %[[DB:.*]] = dsx.matmul
// CHECK-NEXT:   dsx.pack @bucket1 %[[DB]]
// CHECK-NEXT:   dsx.accumulate @bucket1

// WHOLE-NOT: @weight_grad
// WHOLE:     dsx.func @backward1
// WHOLE:       dsx.accumulate @bucket1
// WHOLE-NOT: @weight_grad
dsx.parameter @a {frozen} : f32[8, 8]
dsx.parameter @b : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %a = dsx.weight @a : f32[8, 8]
  %b = dsx.weight @b : f32[8, 8]
  %h = dsx.matmul %x, %a : f32[8, 8]
  %y = dsx.matmul %h, %b : f32[8, 8]
  dsx.output %y {index = 0} : f32[8, 8]
  %dy = dsx.cotangent {index = 0} : f32[8, 8]
  %db = dsx.matmul %h, %dy : f32[8, 8]
  %dh = dsx.matmul %dy, %b : f32[8, 8]
  %dx = dsx.matmul %dh, %a : f32[8, 8]
  dsx.input_grad %dx {index = 0} : f32[8, 8]
  dsx.gradient @b %db : f32[8, 8]
}
