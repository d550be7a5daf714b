// RUN: dsx-opt --dsx-split-phases=checkpoints=false %s | FileCheck %s --check-prefix=SAVED
// RUN: dsx-opt --dsx-split-phases="checkpoints=false level=255" %s | FileCheck %s --check-prefix=AGAIN
// RUN: dsx-opt --dsx-split-phases %s | FileCheck %s --check-prefix=AGAIN

// SAVED:     dsx.save {{.*}} : f32[s0, 32]
// SAVED:     dsx.func @backward
// SAVED-NOT: dsx.matmul

// AGAIN-NOT: dsx.save
// AGAIN:     dsx.func @backward
// AGAIN:     dsx.matmul
// AGAIN:     dsx.tanh
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %w = dsx.input {index = 1} : f32[4, 32]
  %z = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 32]) -> f32[s0, 32] loc(fused<1>["a.py":1:0])
  %h = dsx.tanh %z : f32[s0, 32] loc(fused<1>["a.py":2:0])
  %y = dsx.reduce %h {dims = array<i64: 1>, kind = "sum"} : (f32[s0, 32]) -> f32[s0, 1] loc(fused<1>["a.py":3:0])
  dsx.output %y {index = 0} : f32[s0, 1]
  %dy = dsx.cotangent {index = 0} : f32[s0, 1]
  %dh = dsx.mul %dy, %h : (f32[s0, 1], f32[s0, 32]) -> f32[s0, 32]
  %dx = dsx.slice %dh {dim = 1, start = #dsx.size<0>} : (f32[s0, 32]) -> f32[s0, 4]
  dsx.input_grad %dx {index = 0} : f32[s0, 4]
}
