// RUN: dsx-opt --dsx-chunk-logits %s | FileCheck %s --check-prefix=WHOLE
// RUN: dsx-opt --dsx-chunk-logits="defer skip=false rows=512" %s | FileCheck %s
// RUN: dsx-opt --dsx-chunk-logits=defer %s | FileCheck %s --check-prefix=LABELLED

// Logits that are an output stay whole unless they are deferred.
// WHOLE: dsx.cross_entropy %{{.*}} : (f32[600, 2048]

// CHECK-LABEL: dsx.func @step
// CHECK:       dsx.cross_entropy %[[FIRST:[0-9]+]], {{.*}} : (f32[512, 2048]
// CHECK:       dsx.cross_entropy %{{.*}} : (f32[88, 2048]
// CHECK-DAG:   dsx.output %x {index = 2}
// CHECK-DAG:   dsx.output %w {index = 3}
// The backward has the first chunk's logits, and computes the second's again.
// CHECK:       dsx.cross_entropy_grad %{{.*}}, %{{.*}}, %[[FIRST]],
// CHECK:       %[[AGAIN:[0-9]+]] = dsx.matmul {{.*}} -> f32[88, 2048]
// CHECK:       dsx.cross_entropy_grad %{{.*}}, %{{.*}}, %[[AGAIN]],
// CHECK-LABEL: dsx.func @output1_compute
// CHECK:       dsx.matmul {{.*}} -> f32[600, 2048]

// LABELLED: dsx.measure {{.*}} -> i64[measured(0, 600)]
// LABELLED: dsx.cross_entropy {{.*}}measured(0, 600)
dsx.func @step {
  %x = dsx.input {index = 0, name = "x"} : f32[600, 4]
  %w = dsx.input {index = 1, name = "w"} : f32[4, 2048]
  %t = dsx.input {index = 2} : i64[600]
  %z = dsx.matmul %x, %w : (f32[600, 4], f32[4, 2048]) -> f32[600, 2048]
  %l, %lse = dsx.cross_entropy %z, %t {ignore = -100} : (f32[600, 2048], i64[600]) -> f32[600], f32[600]
  dsx.output %l {index = 0} : f32[600]
  dsx.output %z {index = 1} : f32[600, 2048]
  %dl = dsx.cotangent {index = 0} : f32[600]
  %given = dsx.cotangent {index = 1} : f32[600, 2048]
  %own = dsx.cross_entropy_grad %dl, %lse, %z, %t {ignore = -100}
      : (f32[600], f32[600], f32[600, 2048], i64[600]) -> f32[600, 2048]
  %dz = dsx.add %given, %own : f32[600, 2048]
  %wt = dsx.transpose %w {permutation = array<i64: 1, 0>} : (f32[4, 2048]) -> f32[2048, 4]
  %dx = dsx.matmul %dz, %wt : (f32[600, 2048], f32[2048, 4]) -> f32[600, 4]
  dsx.input_grad %dx {index = 0} : f32[600, 4]
}
