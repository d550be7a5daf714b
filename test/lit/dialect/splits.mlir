// RUN: dsx-opt --verify-only %s | dsx-opt --verify-only | FileCheck %s
// RUN: dsx-opt --verify-only --mlir-print-op-generic %s | dsx-opt --verify-only | FileCheck %s

module attributes {dsx.mesh = #dsx.mesh<sp = 2, tp = 2>} {
  // CHECK: splits = [#dsx.split<tp = 2, dim 0, [2 of 16, 2 of 8, 2 of 8]>]
  dsx.parameter @qkv {splits = [#dsx.split<tp = 2, dim 0, [2 of 16, 2 of 8, 2 of 8]>]} : f32[64, 4]

  dsx.func @splits {
    %x = dsx.input {index = 0} : f32[s0*s1, 10]
    // CHECK: #dsx.split<sp = 2, dim 0, [s1 of 1] times s0>
    %a = dsx.pin %x {split = #dsx.split<sp = 2, dim 0, [s1 of 1] times s0>} : f32[s0*s1, 10]
    // CHECK: #dsx.split<sp = 2, dim 1, [5 of 1, 5 of 1 reversed]>
    %b = dsx.pin %x {split = #dsx.split<sp = 2, dim 1, [5 of 1, 5 of 1 reversed]>} : f32[s0*s1, 10]
  }

  dsx.func @sizes {
    // CHECK: f32[piece(s1, 2, sp)*s0, piece(7, 2, tp)]
    %a = dsx.input {index = 0} : f32[s0*piece(s1, 2, sp), piece(7, 2, tp)]
    // Pieces that are equal, or at a known place, are numbers.
    // CHECK: f32[4, 3, 1, 0]
    %b = dsx.input {index = 1} : f32[piece(8, 2, tp), piece(7, 3, 0), piece(7, 3, 2), piece(2, 4, 3)]
    %counts = dsx.input {index = 2} : i64[2, 4]
    // CHECK: i64[measured(1, 2*s0)]
    %c = dsx.measure %counts : (i64[2, 4]) -> i64[measured(1, s0 + s0)]
  }
}
