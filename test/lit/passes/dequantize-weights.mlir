// RUN: split-file %s %t
// RUN: dsx-opt --dsx-dequantize-weights %t/good.mlir | FileCheck %s
// RUN: dsx-opt --dsx-dequantize-weights --dsx-expand-dequantize --dsx-simplify --dsx-fuse \
// RUN:   %t/good.mlir | FileCheck %s --check-prefix=FUSED
// RUN: dsx-opt --zero3 --dp 2 %t/good.mlir | FileCheck %s --check-prefix=GATHERED
// RUN: not dsx-opt --dsx-dequantize-weights %t/bad.mlir 2>&1 | FileCheck %s --check-prefix=BAD

// CHECK-NOT: codec
// CHECK:     dsx.tanh
// CHECK:     dsx.weight @w.codes
// CHECK:     %[[W:.*]] = dsx.dequantize {{.*}} : (ui8[8, 32], f32[8, 2]) -> f32[8, 64]
// CHECK:     dsx.matmul %{{.*}}, %[[W]]

// FUSED-NOT: dsx.dequantize
// FUSED:     dsx.select
// FUSED:     dsx.matmul

// Only the parts travel.
// GATHERED-NOT: dsx.all_gather {{.*}}f32
// GATHERED:     dsx.all_gather {{.*}}ui8
// GATHERED-NOT: dsx.all_gather {{.*}}f32

// BAD: needs the frozen parameter `w.scales` of f64[8, 1]

//--- good.mlir
module attributes {dsx.format = 1 : i64} {
  dsx.parameter @w {frozen, codec = "nf4"} : f32[8, 64]
  dsx.parameter @w.codes {frozen} : ui8[8, 32]
  dsx.parameter @w.scales {frozen} : i8[8, 1]
  dsx.parameter @w.factors {frozen} : f64[2]
  dsx.func @step {
    %w = dsx.weight @w : f32[8, 64]
    %x = dsx.input {index = 0} : f32[s0, 8]
    %h = dsx.tanh %x : f32[s0, 8]
    %y = dsx.matmul %h, %w : (f32[s0, 8], f32[8, 64]) -> f32[s0, 64]
    dsx.output %y {index = 0} : f32[s0, 64]
  }
}

//--- bad.mlir
dsx.parameter @w {frozen, codec = "int8"} : f32[8, 64]
dsx.parameter @w.codes {frozen} : i8[8, 64]
