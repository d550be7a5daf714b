// DEFINE: %{split} = dsx-opt %s --dsx-bucket-state=bucket-bytes=256 --dsx-data-parallel
// RUN: %{split} --dsx-zero --dsx-narrow-weights=all --dsx-verify | FileCheck %s
// RUN: %{split} --dsx-zero --dsx-narrow-weights | FileCheck %s --check-prefix=CAST
// RUN: %{split} --dsx-narrow-weights=all | FileCheck %s --check-prefix=CAST

// A frozen weight would need half as much memory again.
// CHECK:      dsx.bucket @bucket0 {members = [@w], narrowed
// CHECK:      dsx.bucket @bucket1 {members = [@frozen], offsets
// CHECK:      dsx.read @bucket0 : bf16[32]
// CHECK-NEXT: dsx.all_gather
// CHECK:      dsx.read @bucket1 : f32[32]
// CHECK-NEXT: dsx.cast

// CAST-NOT:  narrowed
// CAST:      dsx.read @bucket0 : f32
// CAST-NEXT: dsx.cast
module attributes {dsx.precision = bf16} {
  dsx.parameter @w : f32[64]
  dsx.parameter @frozen {frozen} : f32[64]
  dsx.func @step {
    %w = dsx.weight @w : bf16[64]
    %f = dsx.weight @frozen : bf16[64]
    %y = dsx.mul %w, %f : bf16[64]
    dsx.output %y {index = 0} : bf16[64]
  }
}
