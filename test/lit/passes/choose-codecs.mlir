// RUN: dsx-opt --dsx-choose-codecs=fp8 %s | FileCheck %s -DWEIGHTS=e4m3 -DGRADIENTS=e5m2
// RUN: dsx-opt --dsx-choose-codecs="fp8 weights=int8 gradients=loco" %s | FileCheck %s -DWEIGHTS=int8 -DGRADIENTS=loco

// CHECK: a tensor whose last dimension varies or is split travels without fp8
module attributes {dsx.mesh = #dsx.mesh<pp = 2, dp = 2>} {
  dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
  dsx.parameter @w : f32[32]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]{dp: split 0}

  dsx.func @forward0 {
    %b = dsx.read @b : f32[16]{dp: split 0}
    // CHECK: dsx.all_gather %b {axis = "dp", codec = "[[WEIGHTS]]"}
    %t = dsx.all_gather %b {axis = "dp"} : (f32[16]{dp: split 0}) -> token<f32[32]>
    %all = dsx.wait %t : (token<f32[32]>) -> f32[32]
    %w = dsx.unpack @w %all {offset = 0} : f32[32]
    %x = dsx.input {index = 0, name = "x"} : f32[s0, 32]
    %y = dsx.mul %x, %w : (f32[s0, 32], f32[32]) -> f32[s0, 32]
    // CHECK: dsx.send %{{.*}} {codec = "e4m3", index = 0}
    dsx.send %y {index = 0} : f32[s0, 32]

    // What no weight went into, short rows, and rows of varying length stay exact.
    // CHECK: dsx.send %x {index = 1}
    dsx.send %x {index = 1} : f32[s0, 32]
    %sums = dsx.reduce %y {dims = array<i64: 1>, kind = "sum"} : (f32[s0, 32]) -> f32[s0, 1]
    // CHECK: dsx.send %{{[0-9]+}} {index = 2}
    dsx.send %sums {index = 2} : f32[s0, 1]
    %turned = dsx.transpose %y {permutation = array<i64: 1, 0>} : (f32[s0, 32]) -> f32[32, s0]
    // CHECK: dsx.send %{{[0-9]+}} {index = 3}
    dsx.send %turned {index = 3} : f32[32, s0]
  }

  dsx.func @backward1 {
    %dy = dsx.cotangent {index = 0} : f32[32]
    // CHECK: dsx.send %{{.*}} {codec = "e5m2", index = 4}
    dsx.send %dy {index = 4} : f32[32]
    %p = dsx.pack @b %dy {members = [@w]} : (f32[32]) -> f32[32]{dp: partial}
    // CHECK: dsx.reduce_scatter %{{.*}} {axis = "dp", codec = "[[GRADIENTS]]"}
    %t = dsx.reduce_scatter %p {axis = "dp"} : (f32[32]{dp: partial}) -> token<f32[16]{dp: split 0}>
  }
}
