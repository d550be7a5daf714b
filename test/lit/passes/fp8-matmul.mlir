// RUN: dsx-opt --dsx-fp8-matmul %s | FileCheck %s --check-prefixes=CHECK,PLAIN
// RUN: dsx-opt --dsx-fp8-matmul=native %s | FileCheck %s --check-prefixes=CHECK,NATIVE

// CHECK: a matmul stays out of fp8
dsx.parameter @fits : f32[16, 32]
dsx.parameter @odd : f32[16, 20]
dsx.bucket @b {members = [@fits, @odd], offsets = array<i64: 0, 512>} : f32[832]

dsx.func @step {
  %b = dsx.read @b : f32[832]
  %fits = dsx.unpack @fits %b {offset = 0} : (f32[832]) -> f32[16, 32]
  %odd = dsx.unpack @odd %b {offset = 512} : (f32[832]) -> f32[16, 20]
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 16]
  // CHECK:  dsx.cast {{.*}} -> f8E4M3FN[s0, 16]
  // CHECK:  dsx.cast {{.*}} -> f8E4M3FN[16, 32]
  // PLAIN:  dsx.matmul
  // NATIVE: aten::_scaled_mm
  // CHECK:  dsx.output
  %y = dsx.matmul %x, %fits : (f32[s0, 16], f32[16, 32]) -> f32[s0, 32]
  dsx.output %y {index = 0} : f32[s0, 32]

  // CHECK-NEXT: dsx.matmul %x, %odd
  %z = dsx.matmul %x, %odd : (f32[s0, 16], f32[16, 20]) -> f32[s0, 20]
  dsx.output %z {index = 1} : f32[s0, 20]

  // CHECK:  dsx.cast {{.*}} -> f8E5M2[s0, 32]
  // NATIVE: aten::_scaled_mm
  %dy = dsx.cotangent {index = 0} : f32[s0, 32]
  %turned = dsx.transpose %x {permutation = array<i64: 1, 0>} : (f32[s0, 16]) -> f32[16, s0]
  %dw = dsx.matmul %turned, %dy : (f32[16, s0], f32[s0, 32]) -> f32[16, 32]
  %p = dsx.pack @b %dw {members = [@fits]} : (f32[16, 32]) -> f32[832]
  dsx.accumulate @b %p {scale = 1.0} : f32[832]
}
