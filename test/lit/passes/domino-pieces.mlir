// A reduce-scatter over 8 ranks moves 7 pieces. At the first rate, one alone
// would not be worth hiding, as 7 are not at the second.
// RUN: dsx-opt --dsx-domino='hints=4096 rates="link { bandwidth: 1e10 }"' %s | FileCheck %s --check-prefix=SLOW
// RUN: dsx-opt --dsx-domino='hints=4096 rates="link { bandwidth: 7e10 }"' %s | FileCheck %s --check-prefix=FAST --implicit-check-not=halves

// SLOW: the batch runs in two halves
// FAST: dsx.reshard
#columns = #dsx.split<tp = 8, dim 1, [1024 of 1]>
module attributes {dsx.mesh = #dsx.mesh<tp = 8>} {
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0, 256]{tp: varying}
    %w = dsx.input {index = 1, name = "w", shared} : f32[256, 1024]{tp: varying}
    %h = dsx.matmul %x, %w : (f32[s0, 256]{tp: varying}, f32[256, 1024]{tp: varying}) -> f32[s0, 1024]{tp: partial}
    %y = dsx.reshard %h {axis = "tp", sums, to = #columns} : (f32[s0, 1024]{tp: partial}) -> f32[s0, 128]{tp: varying}
    dsx.output %y {index = 0} : f32[s0, 128]{tp: varying}
  }
}
