// RUN: dsx-opt --dsx-domino=hints=4096 %s | FileCheck %s --check-prefix=LARGE
// RUN: dsx-opt --dsx-domino=hints=2 %s | FileCheck %s --check-prefix=SMALL --implicit-check-not=halves
// Where the link is a thousand times as fast, there is nothing to hide.
// RUN: dsx-opt --dsx-domino='hints=4096 rates="link { bandwidth: 2e12 }"' %s | FileCheck %s --check-prefix=SMALL --implicit-check-not=halves

// Each half has its own matmul and its own collective.
// LARGE:     dsx.remarks = ["the batch runs in two halves
// LARGE-DAG: %[[X0:.*]] = dsx.slice {{.*}}start = #dsx.size<0>}
// LARGE-DAG: %[[X1:.*]] = dsx.slice {{.*}}start = #dsx.size<floordiv(s0 + 1, 2)>}
// LARGE-DAG: %[[H0:.*]] = dsx.matmul %[[X0]], %w
// LARGE-DAG: %[[H1:.*]] = dsx.matmul %[[X1]], %w
// LARGE-DAG: %[[Y0:.*]] = dsx.reshard %[[H0]]
// LARGE-DAG: %[[Y1:.*]] = dsx.reshard %[[H1]]
// LARGE:     %[[Y:.*]] = dsx.concat %[[Y0]], %[[Y1]] {dim = 0}
// LARGE:     dsx.output %[[Y]]

// For a small batch, a second collective costs more than it hides.
// SMALL:     dsx.reshard {{.*}} -> f32[s0, 1024]
// SMALL-NOT: dsx.reshard
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0, 256]{tp: varying}
    %w = dsx.input {index = 1, name = "w", shared} : f32[256, 1024]{tp: varying}
    %h = dsx.matmul %x, %w : (f32[s0, 256]{tp: varying}, f32[256, 1024]{tp: varying}) -> f32[s0, 1024]{tp: partial}
    %y = dsx.reshard %h {axis = "tp", sums} : (f32[s0, 1024]{tp: partial}) -> f32[s0, 1024]
    dsx.output %y {index = 0} : f32[s0, 1024]
  }
}
