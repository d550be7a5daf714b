// RUN: dsx-opt --dsx-expand-convolutions %s | FileCheck %s

// A product for each tap, in f32.
// CHECK-LABEL:   @forward
// CHECK-COUNT-3: dsx.mul {{.*}} -> f32[s0, s1, 8]
// CHECK-NOT:     dsx.mul
// CHECK:         dsx.cast {{.*}} -> bf16[s0, s1, 8]
dsx.func @forward {
  %x = dsx.input {index = 0} : bf16[s0, s1, 8]
  %w = dsx.input {index = 1} : bf16[8, 3]
  %y = dsx.causal_conv %x, %w : (bf16[s0, s1, 8], bf16[8, 3]) -> bf16[s0, s1, 8]
  dsx.output %y {index = 0} : bf16[s0, s1, 8]
}

// CHECK-LABEL: @gradient
// CHECK-NOT:   dsx.causal_conv
// CHECK:       dsx.eq {{.*}}i64[s0, s1, 1]
// CHECK:       dsx.reduce {{.*}}kind = "sum"
// CHECK-NOT:   dsx.causal_conv
dsx.func @gradient {
  %x = dsx.input {index = 0} : f32[s0, s1, 8]
  %w = dsx.input {index = 1} : f32[8, 2]
  %numbers = dsx.input {index = 2} : i64[s0, s1, 1]
  %dx, %dw = dsx.causal_conv_grad %x, %x, %w, %numbers
      : (f32[s0, s1, 8], f32[s0, s1, 8], f32[8, 2], i64[s0, s1, 1]) -> f32[s0, s1, 8], f32[8, 2]
  dsx.output %dx {index = 0} : f32[s0, s1, 8]
  dsx.output %dw {index = 1} : f32[8, 2]
}
