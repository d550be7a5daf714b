// RUN: dsx-opt --dsx-data-parallel=ranks=4 --dsx-verify %s | FileCheck %s

// CHECK:      dsx.mesh = #dsx.mesh<dp = 4>
// CHECK:      dsx.mul %x, %w : (f32[64]{dp: varying}, f32[64]) -> f32[64]{dp: varying}
// CHECK:      %[[P:.*]] = dsx.pack {{.*}} -> f32[64]{dp: partial}
// CHECK-NEXT: %[[D:.*]] = dsx.defer @b %[[P]]
// CHECK-NEXT: %[[T:.*]] = dsx.all_reduce %[[D]] {axis = "dp"}
// CHECK-NEXT: %[[S:.*]] = dsx.wait %[[T]]
// CHECK-NEXT: dsx.accumulate @b %[[S]] {scale = 0.25} : f32[64]
dsx.parameter @w : f32[64]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[64]

dsx.func @step {
  %x = dsx.input {index = 0, name = "x"} : f32[64]
  %b = dsx.read @b : f32[64]
  %w = dsx.unpack @w %b {offset = 0} : f32[64]
  %y = dsx.mul %x, %w : f32[64]
  dsx.output %y {index = 0} : f32[64]
  %dy = dsx.cotangent {index = 0} : f32[64]
  %dx = dsx.mul %dy, %w : f32[64]
  dsx.input_grad %dx {index = 0} : f32[64]
  %dw = dsx.mul %dy, %x : f32[64]
  %p = dsx.pack @b %dw {members = [@w]} : f32[64]
  dsx.accumulate @b %p {scale = 1.0} : f32[64]
}

// What a forward writes to a buffer stays the rank's own.
// CHECK-LABEL: @buffers
// CHECK:      dsx.input {index = 2, shared} : i64[]{dp: varying}
// CHECK-NEXT: %[[TWICE:.*]] = dsx.add
// CHECK-NEXT: dsx.assign %{{.*}} {index = 1} : f32[4]{dp: varying}
// CHECK-NEXT: dsx.assign %[[TWICE]] {index = 2} : i64[]{dp: varying}
dsx.func @buffers {
  %x = dsx.input {index = 0} : f32[4]
  %mean = dsx.input {index = 1, shared} : f32[4]
  %count = dsx.input {index = 2, shared} : i64[]
  %twice = dsx.add %count, %count : i64[]
  dsx.assign %x {index = 1} : f32[4]
  dsx.assign %twice {index = 2} : i64[]
}

// Each rank may take its own branch in an eager module, even on equal operands.
// CHECK-LABEL: @eager
// CHECK: dsx.eager {{.*}} : (f32[4]) -> i1[]{dp: varying}, f32[4]{dp: varying}
dsx.func @eager {
  %i = dsx.iota {dim = 0} : i64[4]
  %x = dsx.cast %i : (i64[4]) -> f32[4]
  %ticket, %y = dsx.eager %x {index = 0, weights = 0} : (f32[4]) -> i1[], f32[4]
  dsx.output %y {index = 0} : f32[4]
}
