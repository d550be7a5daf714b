// RUN: dsx-opt --dsx-expert-parallel --dsx-split-phases="level=256 resends" %s | FileCheck %s
// RUN: dsx-opt --dsx-expert-parallel --dsx-split-phases="level=256 resends checkpoints=false" %s | FileCheck %s

// Though the checkpoint ends among the experts, nothing of theirs is saved, and
// both ways are gone again.
// CHECK:     dsx.migrate
// CHECK-NOT: dsx.save {{.*}} : f32
// CHECK:     dsx.func @backward
// CHECK:     dsx.migrate
// CHECK:     dsx.grouped_matmul
// CHECK:     dsx.migrate
dsx.parameter @w : f32[8, 4, 2]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %experts = dsx.input {index = 1} : i64[s0]
  %gates = dsx.input {index = 2} : f32[s0, 2]
  %w = dsx.weight @w : f32[8, 4, 2]
  %order, %counts = dsx.route %experts : (i64[s0]) -> i64[s0], i64[8]
  %sorted = dsx.dispatch %x, %order : (f32[s0, 4], i64[s0]) -> f32[s0, 4]
  %h = dsx.grouped_matmul %sorted, %w, %counts : (f32[s0, 4], f32[8, 4, 2], i64[8]) -> f32[s0, 2] loc(fused<1>["a.py":1:0])
  %a = dsx.tanh %h : f32[s0, 2]
  %rows = dsx.combine %a, %order : (f32[s0, 2], i64[s0]) -> f32[s0, 2]
  %y = dsx.mul %rows, %gates : f32[s0, 2]
  dsx.output %y {index = 0} : f32[s0, 2]
  %dy = dsx.cotangent {index = 0} : f32[s0, 2]
  %dgates = dsx.mul %dy, %rows : f32[s0, 2]
  dsx.input_grad %dgates {index = 2} : f32[s0, 2]
}
