// RUN: dsx-opt --zero3 --emit=listing %s | FileCheck %s

// The forward computes straight into the frame and the output.
// CHECK-LABEL: forward:
// CHECK-NEXT: all_gather weights0 -> [[W:t[0-9]+]]
// CHECK-NEXT: wait #0
// CHECK-NEXT: matmul input0, [[W]] -> saved.0
// CHECK-NEXT: [[TANH:kernel_[0-9a-f]+]] saved.0 -> output0

// The gradient is written into the buffer that is sent, and summed into its place.
// CHECK-LABEL: backward:
// CHECK:      matmul {{.*}} -> [[G:t[0-9]+]]
// CHECK-NEXT: accumulate deferred0 -> [[G]] if has_deferred
// CHECK-NEXT: copy [[G]] -> deferred0 if deferring
// CHECK-NEXT: reduce_scatter [[G]] -> gradients0 if reducing
// CHECK-NEXT: wait #{{[0-9]+}} if reducing
// CHECK-NOT:  accumulate

// Equal regions are one kernel. Each piece is computed where it belongs.
// CHECK-LABEL: targets:
// CHECK-NEXT: [[TANH]] input0 -> output0{{ }}
// CHECK-NEXT: [[TANH]] input1 -> output0+(32*s1)
// CHECK-NOT:  copy
module attributes {dsx.format = 1} {
  dsx.parameter @w : f32[8, 8]
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0, 8]
    %w = dsx.weight @w : f32[8, 8]
    %m = dsx.matmul %x, %w : (f32[s0, 8], f32[8, 8]) -> f32[s0, 8]
    %y = dsx.tanh %m : f32[s0, 8]
    dsx.output %y {index = 0} : f32[s0, 8]
    %dy = dsx.cotangent {index = 0} : f32[s0, 8]
    %dm = dsx.mul %dy, %m : f32[s0, 8]
    %xt = dsx.transpose %x {permutation = array<i64: 1, 0>} : (f32[s0, 8]) -> f32[8, s0]
    %dw = dsx.matmul %xt, %dm : (f32[8, s0], f32[s0, 8]) -> f32[8, 8]
    dsx.gradient @w %dw : f32[8, 8]
  }
  dsx.func @targets {
    %x = dsx.input {index = 0} : f32[s1, 8]
    %y = dsx.input {index = 1} : f32[s2, 8]
    %a = dsx.tanh %x : f32[s1, 8]
    %b = dsx.tanh %y : f32[s2, 8]
    %c = dsx.concat %a, %b {dim = 0} : (f32[s1, 8], f32[s2, 8]) -> f32[s1 + s2, 8]
    dsx.output %c {index = 0} : f32[s1 + s2, 8]
  }
}
