// RUN: dsx-opt --dsx-refine-shapes --dsx-simplify %s | FileCheck %s

// CHECK-LABEL: @before_a_cut
// CHECK:      %[[A:.*]] = dsx.reshape %a : {{.*}} -> f32[s0, s1, 8]
// CHECK:      %[[SUM:.*]] = dsx.add %[[A]], %bias : (f32[s0, s1, 8], f32[8])
// CHECK-NEXT: dsx.mul %[[SUM]], %c
dsx.func @before_a_cut {
  %a = dsx.input {index = 0, name = "a"} : f32[s0*s1, 8]
  %bias = dsx.input {index = 1, name = "bias"} : f32[8]
  %c = dsx.input {index = 2, name = "c"} : f32[s0, s1, 8]
  %sum = dsx.add %a, %bias : (f32[s0*s1, 8], f32[8]) -> f32[s0*s1, 8]
  %cut = dsx.reshape %sum : (f32[s0*s1, 8]) -> f32[s0, s1, 8]
  %product = dsx.mul %cut, %c : f32[s0, s1, 8]
  dsx.output %product {index = 0} : f32[s0, s1, 8]
}

// A reduction runs over both parts, and an iota keeps its dimension.
// CHECK-LABEL: @after_a_join
// CHECK: %[[E:.*]] = dsx.exp %x
// CHECK: %[[I:.*]] = dsx.iota {dim = 2} : f32[1, 1, 8]
// CHECK: %[[M:.*]] = dsx.mul %[[E]], %[[I]]
// CHECK: %[[R:.*]] = dsx.reduce %[[M]] {dims = array<i64: 0, 1>
// CHECK: dsx.reshape %[[R]] : (f32[1, 1, 8]) -> f32[1, 8]
dsx.func @after_a_join {
  %x = dsx.input {index = 0, name = "x"} : f32[s0, s1, 8]
  %e = dsx.exp %x : f32[s0, s1, 8]
  %rows = dsx.reshape %e : (f32[s0, s1, 8]) -> f32[s0*s1, 8]
  %i = dsx.iota {dim = 1} : f32[1, 8]
  %m = dsx.mul %rows, %i : (f32[s0*s1, 8], f32[1, 8]) -> f32[s0*s1, 8]
  %r = dsx.reduce %m {kind = "sum", dims = array<i64: 0>} : (f32[s0*s1, 8]) -> f32[1, 8]
  dsx.output %r {index = 0} : f32[1, 8]
}

// No iota counts along two dimensions, and the last reshape is no cut.
// CHECK-LABEL: @left_alone
// CHECK: dsx.mul {{.*}} -> f32[s0*s1, 8]
// CHECK: dsx.neg {{.*}} : f32[8, s1, s0]
dsx.func @left_alone {
  %x = dsx.input {index = 0} : f32[s0, s1, 8]
  %e = dsx.exp %x : f32[s0, s1, 8]
  %rows = dsx.reshape %e : (f32[s0, s1, 8]) -> f32[s0*s1, 8]
  %i = dsx.iota {dim = 0} : f32[s0*s1, 1]
  %m = dsx.mul %rows, %i : (f32[s0*s1, 8], f32[s0*s1, 1]) -> f32[s0*s1, 8]
  %other = dsx.reshape %m : (f32[s0*s1, 8]) -> f32[8, s1, s0]
  %n = dsx.neg %other : f32[8, s1, s0]
  dsx.output %n {index = 0} : f32[8, s1, s0]
}
