// RUN: dsx-opt --dsx-simplify %s | FileCheck %s

// CHECK-LABEL: @views_and_identities
// CHECK-NEXT: %x = dsx.input
// CHECK-NEXT: dsx.output %x
dsx.func @views_and_identities {
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 4]
  %a = dsx.transpose %x {permutation = array<i64: 1, 0>} : (f32[s0, 4]) -> f32[4, s0]
  %b = dsx.transpose %a {permutation = array<i64: 1, 0>} : (f32[4, s0]) -> f32[s0, 4]
  %c = dsx.reshape %b : (f32[s0, 4]) -> f32[4*s0]
  %d = dsx.reshape %c : (f32[4*s0]) -> f32[s0, 4]
  %one = dsx.constant {value = 1.0} : f32[]
  %e = dsx.mul %one, %d : (f32[], f32[s0, 4]) -> f32[s0, 4]
  dsx.output %e {index = 0} : f32[s0, 4]
}

// CHECK-LABEL: @broadcast_last
// CHECK:      %[[E:.*]] = dsx.exp %x : f32[4]
// CHECK-NEXT: dsx.broadcast %[[E]]
dsx.func @broadcast_last {
  %x = dsx.input {index = 0, name = "x"} : f32[4]
  %a = dsx.broadcast %x : (f32[4]) -> f32[s0, 4]
  %b = dsx.exp %a : f32[s0, 4]
  dsx.output %b {index = 0} : f32[s0, 4]
}

// CHECK-LABEL: @gradients_of_two_slices
// CHECK:      %[[C:.*]] = dsx.concat %x, %y
// CHECK-NEXT: dsx.output %[[C]]
dsx.func @gradients_of_two_slices {
  %x = dsx.input {index = 0, name = "x"} : f32[2]
  %y = dsx.input {index = 1, name = "y"} : f32[2]
  %zero = dsx.constant {value = 0.0} : f32[2]
  %a = dsx.concat %x, %zero {dim = 0} : (f32[2], f32[2]) -> f32[4]
  %b = dsx.concat %zero, %y {dim = 0} : (f32[2], f32[2]) -> f32[4]
  %c = dsx.add %a, %b : f32[4]
  dsx.output %c {index = 0} : f32[4]
}

// CHECK-LABEL: @tied_gradient
// CHECK:      %[[M:.*]] = dsx.matmul {{.*}} -> f32[9, 4]
// CHECK-NEXT: %[[S:.*]] = dsx.embedding_grad %x, %ids, %[[M]]
// CHECK-NEXT: dsx.output %[[S]]
dsx.func @tied_gradient {
  %x = dsx.input {index = 0, name = "x"} : f32[4, 4]
  %y = dsx.input {index = 1, name = "y"} : f32[4, 9]
  %ids = dsx.input {index = 2, name = "ids"} : i64[4]
  %m = dsx.matmul %x, %y : (f32[4, 4], f32[4, 9]) -> f32[4, 9]
  %t = dsx.transpose %m {permutation = array<i64: 1, 0>} : (f32[4, 9]) -> f32[9, 4]
  %e = dsx.embedding_grad %x, %ids : (f32[4, 4], i64[4]) -> f32[9, 4]
  %s = dsx.add %t, %e : f32[9, 4]
  dsx.output %s {index = 0} : f32[9, 4]
}

// CHECK-LABEL: @turned_for_a_product
// CHECK:      %[[M:.*]] = dsx.matmul %x, %w
// CHECK-NEXT: dsx.transpose %[[M]]
dsx.func @turned_for_a_product {
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 4]
  %w = dsx.input {index = 1, name = "w"} : f32[4, 9]
  %m = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 9]) -> f32[s0, 9]
  %t = dsx.transpose %m {permutation = array<i64: 1, 0>} : (f32[s0, 9]) -> f32[9, s0]
  %p = dsx.matmul %t, %x : (f32[9, s0], f32[s0, 4]) -> f32[9, 4]
  dsx.output %p {index = 0} : f32[9, 4]
}

// A sum over a piece of one element folds away, and is still pending.
// CHECK-LABEL: @pending_sum
// CHECK:      %[[T:.*]] = dsx.reshape %x : (f32[1, 4]{tp: varying}) -> f32[1, 4]{tp: partial}
// CHECK-NEXT: dsx.output %[[T]]
dsx.func @pending_sum {
  %x = dsx.input {index = 0, name = "x"} : f32[1, 4]{tp: varying}
  %s = dsx.reduce %x {dims = array<i64: 0>, kind = "sum"} : (f32[1, 4]{tp: varying}) -> f32[1, 4]{tp: partial}
  dsx.output %s {index = 0} : f32[1, 4]{tp: partial}
}
