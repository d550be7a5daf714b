// Stages are cut by the cluster's rates. Over a slow network, the narrowest tensor
// travels, however uneven the stages become.
// RUN: split-file %s %t
// DEFINE: %{cut} = dsx-opt %t/model.mlir --pp 2 --target cuda:sm_90
// RUN: %{cut} | FileCheck %s --check-prefix=EVEN
// RUN: %{cut} --cluster 2xh100 | FileCheck %s --check-prefix=EVEN
// RUN: %{cut} --cluster %t/slow.yaml | FileCheck %s --check-prefix=NARROW

// EVEN:   dsx.send {{.*}} : f32[4096, 4096]
// NARROW: dsx.send {{.*}} : f32[4096, 8]

//--- slow.yaml
base: h100
ranks_per_host: 1
hosts: 2
network:
  bandwidth: 100 MB/s

//--- model.mlir
module attributes {dsx.format = 1} {
  dsx.parameter @a {frozen} : f32[4096, 4096]
  dsx.parameter @b {frozen} : f32[4096, 4096]
  dsx.parameter @down {frozen} : f32[4096, 8]
  dsx.parameter @head {frozen} : f32[8, 8]
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[4096, 4096]
    %a = dsx.weight @a : f32[4096, 4096]
    %0 = dsx.matmul %x, %a : f32[4096, 4096]
    %b = dsx.weight @b : f32[4096, 4096]
    %1 = dsx.matmul %0, %b : f32[4096, 4096]
    %down = dsx.weight @down : f32[4096, 8]
    %2 = dsx.matmul %1, %down : (f32[4096, 4096], f32[4096, 8]) -> f32[4096, 8]
    %head = dsx.weight @head : f32[8, 8]
    %3 = dsx.matmul %2, %head : (f32[4096, 8], f32[8, 8]) -> f32[4096, 8]
    dsx.output %3 {index = 0} : f32[4096, 8]
  }
}
