// RUN: dsx-opt --dsx-fp8-matmul=native %s | FileCheck %s

// The greatest element is found in 16 bits, so only the codes need the f32 values.
// CHECK:      dsx.abs %x : bf16[s0, 16]
// CHECK-NEXT: dsx.reduce {{.*}} -> bf16[1, 1]
// CHECK-NEXT: dsx.cast {{.*}} -> f32[1, 1]
dsx.parameter @w : bf16[16, 32]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : bf16[512]

dsx.func @step {
  %b = dsx.read @b : bf16[512]
  %w = dsx.unpack @w %b {offset = 0} : (bf16[512]) -> bf16[16, 32]
  %x = dsx.input {index = 0, name = "x"} : bf16[s0, 16]
  %y = dsx.matmul %x, %w : (bf16[s0, 16], bf16[16, 32]) -> bf16[s0, 32]
  dsx.output %y {index = 0} : bf16[s0, 32]
}
