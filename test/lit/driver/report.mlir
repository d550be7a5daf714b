// RUN: dsx-opt --zero3 --precision=bf16 --target cuda:sm_90 --emit=report %s | FileCheck %s

// CHECK:      Target: cuda:sm_90
// CHECK-NEXT: Mesh: dp = 2
// CHECK:      function launches moved host waits collectives sent
// CHECK-NEXT: forward {{[1-9]}} {{.*}} 0 1 64 B
// CHECK-NEXT: backward {{[1-9]}} {{.*}} 0 1 128 B
// CHECK:      forward, compute stream:
// CHECK-NEXT: #0 copy if uncast
// CHECK:      kernel_{{.*}}<<<1, 256>>>
// CHECK:      wait #1
// CHECK:      matmul
// CHECK:      forward, communication stream:
// CHECK-NEXT: #1 ncclAllGather of bucket0, bf16[64] (128 B), over dp
// CHECK:      backward, communication stream:
// CHECK-NEXT: ncclReduceScatter of bucket0, f32[64] (256 B), over dp if reducing

// RUN: dsx-opt --zero3 --pp=2 --schedule=zb --microbatches=2 --target cuda:sm_90 --emit=report \
// RUN:   --batch-sizes=32 %examples/model.mlir | FileCheck %s --check-prefix=STAGES

// STAGES:      Mesh: pp = 2, dp = 2
// STAGES:      Pipeline, as simulated
// STAGES:      rank 0 F{{.*}}B{{.*}}W
// STAGES-NEXT: rank 1 ...{{.*}}F{{.*}}B{{.*}}W
// STAGES-NEXT: rank 0 idle {{[0-9]+}}%, peak {{.*}}iB, stage 0 from first
// STAGES:      Modules, on a rank that holds them, for one micro-batch of s0=32:
// STAGES-NEXT: module parameters FLOPs state saved
// STAGES-NEXT: first 16.38 k 2.097 M 128 KiB
// STAGES:      second 16.38 k 3.146 M 128 KiB
// STAGES:      total 53.25 k 9.175 M 416 KiB
// STAGES:      weight_grad1 on rank 1, compute stream:
// STAGES:      reduce1 on rank 1, communication stream:
// STAGES-NEXT: ncclReduceScatter of {{.*}} (16 KiB), over dp {{.*}} // gradient of head (model.py:20)

module attributes {dsx.format = 1} {
  dsx.parameter @w : f32[8, 8]
  dsx.func @step {
    %w = dsx.weight @w : f32[8, 8]
    %x = dsx.input {index = 0} : f32[8, 8]
    %y = dsx.matmul %w, %x : f32[8, 8]
    dsx.output %y {index = 0} : f32[8, 8]
    %dy = dsx.cotangent {index = 0} : f32[8, 8]
    %xt = dsx.transpose %x {permutation = array<i64: 1, 0>} : f32[8, 8]
    %dw = dsx.matmul %dy, %xt : f32[8, 8]
    dsx.gradient @w %dw : f32[8, 8]
  }
}
