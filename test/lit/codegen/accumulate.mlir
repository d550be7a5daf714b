// RUN: dsx-opt --emit=listing %s | FileCheck %s

// Where nothing is reduced or scaled, products add straight to the gradients.
// CHECK-LABEL: backward:
// CHECK-NEXT: accumulate_matmul {{.*}} -> gradients0{{ }}
// CHECK-NEXT: matmul {{.*}}, gradients0 -> gradients0{{ }}
// CHECK-NEXT: kernel_{{.*}} -> [[B:t[0-9]+]]
// CHECK-NEXT: accumulate [[B]] -> gradients{{[01]}}
// CHECK-NOT:  {{copy|accumulate }}
module attributes {dsx.format = 1} {
  dsx.parameter @w : f32[8, 8]
  dsx.parameter @b : f32[8, 8]
  dsx.func @step {
    %w = dsx.weight @w : f32[8, 8]
    %b = dsx.weight @b : f32[8, 8]
    %y = dsx.matmul %w, %w, %b : f32[8, 8]
    dsx.output %y {index = 0} : f32[8, 8]
    %dy = dsx.cotangent {index = 0} : f32[8, 8]
    %first = dsx.matmul %dy, %w : f32[8, 8]
    %dw = dsx.matmul %w, %dy, %first : f32[8, 8]
    dsx.gradient @w %dw : f32[8, 8]
    %db = dsx.neg %dy : f32[8, 8]
    dsx.gradient @b %db : f32[8, 8]
  }
}
