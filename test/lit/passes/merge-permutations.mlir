// RUN: dsx-opt --dsx-merge-permutations %s | FileCheck %s

// Only indices are repeated and sorted. The rows are read where they lie.
// CHECK:     %[[TOKENS:.*]] = dsx.dispatch {{.*}} -> i64[2*s0, 1]
// CHECK:     %[[ROWS:.*]] = dsx.take %{{.*}}, %[[TOKENS]] : (f32[s0, 4], i64[2*s0, 1]) -> f32[2*s0, 4]
// CHECK:     %[[RESULTS:.*]] = dsx.tanh %[[ROWS]]
// CHECK:     dsx.combine {{.*}} -> i64[2*s0, 1]
// CHECK:     %[[BACK:.*]] = dsx.take %[[RESULTS]], {{.*}} -> f32[s0, 2, 4]
// CHECK-NEXT: dsx.reduce %[[BACK]]
dsx.func @forward {
  %x = dsx.input {index = 0} : f32[s0, 1, 4]
  %choices = dsx.input {index = 1} : i64[2*s0]
  %order, %counts = dsx.route %choices : (i64[2*s0]) -> i64[2*s0], i64[8]
  %twice = dsx.broadcast %x : (f32[s0, 1, 4]) -> f32[s0, 2, 4]
  %rows = dsx.reshape %twice : (f32[s0, 2, 4]) -> f32[2*s0, 4]
  %sorted = dsx.dispatch %rows, %order : (f32[2*s0, 4], i64[2*s0]) -> f32[2*s0, 4]
  %results = dsx.tanh %sorted : f32[2*s0, 4]
  %back = dsx.combine %results, %order : (f32[2*s0, 4], i64[2*s0]) -> f32[2*s0, 4]
  %pairs = dsx.reshape %back : (f32[2*s0, 4]) -> f32[s0, 2, 4]
  %y = dsx.reduce %pairs {dims = array<i64: 1>, kind = "sum"} : (f32[s0, 2, 4]) -> f32[s0, 1, 4]
  dsx.output %y {index = 0} : f32[s0, 1, 4]
}
