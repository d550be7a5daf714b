// RUN: dsx-opt %s --dsx-sample-gradients | FileCheck %s
// RUN: dsx-opt %s --zero3 --detect-anomaly --emit=listing | FileCheck %s --check-prefix=PROGRAM

// CHECK: module attributes {{.*}}dsx.samples

// The samples are taken before the bucket is reduced.
// PROGRAM: {{samples|SAMPLES}}
// PROGRAM: reduce_scatter
module attributes {dsx.format = 1} {
  dsx.parameter @w : f32[64, 64]
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[64, 64]
    %w = dsx.weight @w : f32[64, 64]
    %y = dsx.matmul %x, %w : f32[64, 64]
    dsx.output %y {index = 0} : f32[64, 64]
    %dy = dsx.cotangent {index = 0} : f32[64, 64]
    %dw = dsx.matmul %x, %dy : f32[64, 64]
    dsx.gradient @w %dw : f32[64, 64]
  }
}
