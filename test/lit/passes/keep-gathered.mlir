// DEFINE: %{split} = --dsx-split-phases --dsx-keep-gathered
// RUN: dsx-opt %s --dsx-data-parallel --dsx-zero %{split} | FileCheck %s --check-prefix=FREED
// RUN: dsx-opt %s --dsx-data-parallel --dsx-zero=stage=2 %{split} | FileCheck %s --check-prefix=KEPT

// FREED: dsx.func @forward
// FREED: dsx.all_gather
// FREED: dsx.func @backward
// FREED: dsx.all_gather

// KEPT:     dsx.bucket @b {{.*}} resident}
// KEPT:     dsx.refresh @b {axis = "dp"}
// KEPT:     dsx.func @backward
// KEPT:     dsx.read @b : f32[64]{{$}}
// KEPT-NOT: dsx.all_gather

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
