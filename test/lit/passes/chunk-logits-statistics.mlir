// RUN: dsx-opt --dsx-chunk-logits="rows=512" %s | FileCheck %s

// A sum over each row goes into the chunks too, with what it needs of the loss,
// since it is zero for a token without a label.
// CHECK-NOT: f32[600, 2048]
// CHECK:     dsx.cross_entropy
// CHECK:     dsx.reduce
// CHECK:     dsx.cross_entropy
// CHECK:     dsx.reduce
// CHECK-NOT: f32[600, 2048]
dsx.func @step {
  %x = dsx.input {index = 0, name = "x"} : f32[600, 4]
  %w = dsx.input {index = 1, name = "w"} : f32[4, 2048]
  %t = dsx.input {index = 2} : i64[600]
  %z = dsx.matmul %x, %w : (f32[600, 4], f32[4, 2048]) -> f32[600, 2048]
  %l, %lse = dsx.cross_entropy %z, %t {ignore = -100} : (f32[600, 2048], i64[600]) -> f32[600], f32[600]
  %column = dsx.reshape %l : (f32[600]) -> f32[600, 1]
  %shifted = dsx.sub %z, %column : (f32[600, 2048], f32[600, 1]) -> f32[600, 2048]
  %ignored = dsx.constant {value = -100} : i64[]
  %labelled = dsx.ne %t, %ignored : (i64[600], i64[]) -> i1[600]
  %rows = dsx.reshape %labelled : (i1[600]) -> i1[600, 1]
  %zero = dsx.constant {value = 0.0} : f32[]
  %terms = dsx.select %rows, %shifted, %zero : (i1[600, 1], f32[600, 2048], f32[]) -> f32[600, 2048]
  %sums = dsx.reduce %terms {dims = array<i64: 1>, kind = "sum"} : (f32[600, 2048]) -> f32[600, 1]
  dsx.output %l {index = 0} : f32[600]
  dsx.output %sums {index = 1} : f32[600, 1]
}
