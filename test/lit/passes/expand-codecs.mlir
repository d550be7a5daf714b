// RUN: dsx-opt --dsx-expand-codecs --split-input-file --verify-diagnostics %s | FileCheck %s --implicit-check-not=codec

module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[1024]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[512]{dp: split 0}

  // Two blocks of 256 bytes, each with a scale.
  // CHECK-LABEL: @forward
  // CHECK:       dsx.cast {{.*}} -> f8E4M3FN[1, 2, 1, 256]
  // CHECK:       dsx.all_gather {{.*}} -> token<ui8[2, 2, 260]>
  // CHECK:       dsx.output %{{.*}} : f32[1024]
  dsx.func @forward {
    %own = dsx.read @b : f32[512]{dp: split 0}
    %t = dsx.all_gather %own {axis = "dp", codec = "e4m3"} : (f32[512]{dp: split 0}) -> token<f32[1024]>
    %all = dsx.wait %t : (token<f32[1024]>) -> f32[1024]
    dsx.output %all {index = 0} : f32[1024]
  }

  // The error is added before the encoding, and the sum is made after the wait.
  // CHECK-LABEL: @backward
  // CHECK:       dsx.carried {{.*}} : bf16[2, 8, 2, 32]
  // CHECK:       dsx.carry
  // CHECK:       dsx.all_to_all {{.*}} -> token<ui8[2, 8, 36]
  // CHECK-NEXT:  dsx.wait
  // CHECK:       dsx.reduce %{{.*}} {dims = array<i64: 0>, kind = "sum"} : (f32[2, 8, 2, 32]{dp: varying})
  dsx.func @backward {
    %g = dsx.input {index = 0} : f32[1024]{dp: partial}
    %t = dsx.reduce_scatter %g {axis = "dp", codec = "loco", label = "b"} : (f32[1024]{dp: partial}) -> token<f32[512]{dp: split 0}>
    %sum = dsx.wait %t : (token<f32[512]{dp: split 0}>) -> f32[512]{dp: split 0}
    dsx.accumulate @b %sum {scale = 0.5} : f32[512]{dp: split 0}
  }
}

// -----

// CHECK: dsx.send %{{.*}} : ui8[s0, 68]
// CHECK: dsx.receive {{.*}} : ui8[s0, 68]
// CHECK: dsx.output %{{.*}} : bf16[s0, 64]
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.func @forward0 {
  %x = dsx.input {index = 0} : bf16[s0, 64]
  dsx.send %x {codec = "e4m3", index = 0} : bf16[s0, 64]
}
dsx.func @forward1 {
  %x = dsx.receive {codec = "e4m3", index = 0} : bf16[s0, 64]
  dsx.output %x {index = 0} : bf16[s0, 64]
}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.func @forward0 {
  %x = dsx.input {index = 0} : f32[s0, 64]
  // expected-error @+1 {{cannot be compressed as "zip"; the codecs are bf16}}
  dsx.send %x {codec = "zip", index = 0} : f32[s0, 64]
}
