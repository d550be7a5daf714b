// RUN: dsx-opt --tp 2 --emit=listing %s | FileCheck %s
// RUN: dsx-opt --tp 2 --target cuda:sm_90 --emit=listing %s | FileCheck %s

// Pieces of sequences move from where they are computed.
// CHECK-LABEL: forward:
// CHECK-NEXT: matmul {{.*}} -> [[TERMS:t[0-9]+]]
// CHECK-NEXT: reduce_scatter [[TERMS]] -> [[PIECE:t[0-9]+]]
// CHECK-NEXT: wait
// CHECK-NEXT: kernel_{{.*}} [[PIECE]] -> output0+(
// CHECK-NEXT: all_gather -> output0
// CHECK-NEXT: wait
// CHECK-NOT:  copy
module attributes {dsx.format = 1} {
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0, s1, 8]
    %w = dsx.input {index = 1} : f32[s0, 8, 4]
    %own = dsx.pin %x {split = #dsx.split<tp = 2, dim 2, [2 of 4]>} : f32[s0, s1, 8]
    %m = dsx.matmul %own, %w : (f32[s0, s1, 8], f32[s0, 8, 4]) -> f32[s0, s1, 4]
    %y = dsx.tanh %m : f32[s0, s1, 4]
    %z = dsx.pin %y {split = #dsx.split<tp = 2, dim 1, [s1 of 1]>} : f32[s0, s1, 4]
    dsx.output %z {index = 0} : f32[s0, s1, 4]
  }
}
