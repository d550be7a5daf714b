// RUN: dsx-opt --dsx-set-precision=precision=bf16 %s | FileCheck %s --check-prefixes=CHECK,BF16
// RUN: dsx-opt --dsx-set-precision=precision=fp16 %s | FileCheck %s --check-prefixes=CHECK,FP16
// RUN: dsx-opt --zero3 --precision=bf16 %s | FileCheck %s --check-prefix=ZERO3
// RUN: dsx-opt --zero2 --precision=bf16 %s | FileCheck %s --check-prefix=ZERO2
// RUN: sed s/f32/bf16/g %s | not dsx-opt --precision=bf16 2>&1 | FileCheck %s --check-prefix=NARROW

// NARROW: error: w is 'bf16', but master weights are f32

module attributes {dsx.format = 1} {
  dsx.parameter @w : f32[8, 8]
  dsx.func @step {
    // CHECK: %w = dsx.weight @w : [[N:b?f16]][8, 8]
    %w = dsx.weight @w : f32[8, 8]
    %x = dsx.input {index = 0} : f32[8, 8]
    %table = dsx.input {index = 1, shared} : f32[8, 8]

    // A product that depends on no weight keeps its digits.
    // CHECK:      %[[ANGLES:.*]] = dsx.matmul %{{.*}} : f32[8, 8]
    // CHECK-NEXT: %[[X:.*]] = dsx.cast %[[ANGLES]] : (f32[8, 8]) -> [[N]][8, 8]
    %angles = dsx.matmul %x, %table : f32[8, 8]

    // CHECK-NEXT: %[[T:.*]] = dsx.transpose %w {{.*}} : [[N]][8, 8]
    // CHECK-NEXT: %[[Y:.*]] = dsx.matmul %[[X]], %[[T]] : [[N]][8, 8]
    // CHECK-NEXT: %[[WIDE:.*]] = dsx.cast %[[Y]] : ([[N]][8, 8]) -> f32[8, 8]
    // CHECK-NEXT: dsx.output %[[WIDE]]
    %t = dsx.transpose %w {permutation = array<i64: 1, 0>} : f32[8, 8]
    %y = dsx.matmul %angles, %t : f32[8, 8]
    dsx.output %y {index = 0} : f32[8, 8]

    // BF16-NOT:   dsx.loss_scale
    // FP16:       %[[SCALE:.*]] = dsx.loss_scale
    // FP16:       %[[INVERSE:.*]] = dsx.div %{{.*}}, %[[SCALE]]
    // FP16-NEXT:  dsx.mul %cotangent, %[[SCALE]]
    // BF16:       %[[DW:.*]] = dsx.matmul %{{.*}}, %[[X]] : (bf16[8, 8], bf16[8, 8]) -> f32[8, 8]
    // BF16-NEXT:  dsx.gradient @w %[[DW]] : f32[8, 8]
    // FP16:       %[[DW:.*]] = dsx.matmul %{{.*}}, %[[X]] : f16[8, 8]
    // FP16-NEXT:  %[[GRAD:.*]] = dsx.cast %[[DW]]
    // FP16-NEXT:  %[[UNSCALED:.*]] = dsx.mul %[[GRAD]], %[[INVERSE]]
    // FP16-NEXT:  dsx.gradient @w %[[UNSCALED]] : f32[8, 8]
    %dy = dsx.cotangent {index = 0} : f32[8, 8]
    %dyt = dsx.transpose %dy {permutation = array<i64: 1, 0>} : f32[8, 8]
    %dw = dsx.matmul %dyt, %angles : f32[8, 8]
    dsx.gradient @w %dw : f32[8, 8]
  }
}

// Gathers move 16 bits, and reductions 32.
// ZERO3:      dsx.read @bucket0 : f32[32]{dp: split 0}
// ZERO3-NEXT: dsx.cast
// ZERO3-NEXT: dsx.all_gather {{.*}} -> token<bf16[64]>
// ZERO3:      dsx.reduce_scatter {{.*}} -> token<f32[32]{dp: split 0}>
// ZERO2:      dsx.refresh @bucket0 {{.*}} token<bf16[64]>
