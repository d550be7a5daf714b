// RUN: dsx-opt --dsx-domino=hints=4096 %s | FileCheck %s

// A gradient is complete as soon as it is computed, and not at the end of the step,
// where its dsx.gradient and the views before that stood.
// CHECK:      dsx.cotangent
// CHECK:      dsx.matmul {{.*}} -> f32[256, 1024]
// CHECK-NEXT: dsx.transpose
// CHECK-NEXT: dsx.gradient @w
// CHECK:      dsx.matmul
// CHECK:      dsx.input_grad
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.parameter @w : f32[1024, 256]
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0, 256]
    %w = dsx.weight @w : f32[1024, 256]
    %v = dsx.input {index = 1} : f32[256, 1024]{tp: varying}
    %h = dsx.matmul %x, %v : (f32[s0, 256], f32[256, 1024]{tp: varying}) -> f32[s0, 1024]{tp: partial}
    %y = dsx.reshard %h {axis = "tp", sums} : (f32[s0, 1024]{tp: partial}) -> f32[s0, 1024]
    dsx.output %y {index = 0} : f32[s0, 1024]
    %dy = dsx.cotangent {index = 0} : f32[s0, 1024]
    %xt = dsx.transpose %x {permutation = array<i64: 1, 0>} : (f32[s0, 256]) -> f32[256, s0]
    %dwt = dsx.matmul %xt, %dy : (f32[256, s0], f32[s0, 1024]) -> f32[256, 1024]
    %dx = dsx.matmul %dy, %w : (f32[s0, 1024], f32[1024, 256]) -> f32[s0, 256]
    dsx.input_grad %dx {index = 0} : f32[s0, 256]
    %dw = dsx.transpose %dwt {permutation = array<i64: 1, 0>} : (f32[256, 1024]) -> f32[1024, 256]
    dsx.gradient @w %dw : f32[1024, 256]
  }
}
