// RUN: dsx-opt --dsx-expert-parallel --split-input-file --verify-diagnostics %s | FileCheck %s

// CHECK: dsx.mesh = #dsx.mesh<ep = 2>
// CHECK: dsx.parameter @w {splits = [#dsx.split<ep = 2, dim 0, [2 of 4]>]} : f32[8, 4, 6]
// CHECK: dsx.weight @w : f32[4, 4, 6]

// The ranks exchange their counts, and route the arriving rows again.
// CHECK: %[[SENT:.*]] = dsx.reshape %counts : (i64[8]) -> i64[2, 4]
// CHECK: %[[TRADED:.*]] = dsx.reshard {{.*}}axis = "ep"
// CHECK: %[[RECEIVED:.*]] = dsx.reshape %[[TRADED]]
// CHECK: %[[LIST:.*]] = dsx.measure %[[RECEIVED]] {{.*}} -> i64[measured(0, s0)]
// CHECK: %[[ORDER:.*]], %[[COUNTS:.*]] = dsx.route %[[LIST]] {{.*}}, i64[4]

// Rows go to their experts, and come back with the counts swapped.
// CHECK: %[[SORTED:.*]] = dsx.dispatch %x, %order :
// CHECK: %[[THERE:.*]] = dsx.migrate %[[SORTED]], %[[SENT]], %[[RECEIVED]],
// CHECK: %[[ROWS:.*]] = dsx.dispatch %[[THERE]], %[[ORDER]]
// CHECK: dsx.grouped_matmul %[[ROWS]], %w, %[[COUNTS]]
// CHECK: %[[A:.*]] = dsx.tanh {{.*}} : f32[measured(0, s0), 6]
// CHECK: %[[UNSORTED:.*]] = dsx.combine %[[A]], %[[ORDER]]
// CHECK: %[[BACK:.*]] = dsx.migrate %[[UNSORTED]], %[[RECEIVED]], %[[SENT]], {{.*}} -> f32[s0, 6]
// CHECK: dsx.combine %[[BACK]], %order :
dsx.parameter @w : f32[8, 4, 6]
dsx.func @step {
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 4]
  %experts = dsx.input {index = 1} : i64[s0]
  %w = dsx.weight @w : f32[8, 4, 6]
  %order, %counts = dsx.route %experts : (i64[s0]) -> i64[s0], i64[8]
  %sorted = dsx.dispatch %x, %order : (f32[s0, 4], i64[s0]) -> f32[s0, 4]
  %h = dsx.grouped_matmul %sorted, %w, %counts : (f32[s0, 4], f32[8, 4, 6], i64[8]) -> f32[s0, 6]
  %a = dsx.tanh %h : f32[s0, 6]
  %y = dsx.combine %a, %order : (f32[s0, 6], i64[s0]) -> f32[s0, 6]
  dsx.output %y {index = 0} : f32[s0, 6]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %experts = dsx.input {index = 1} : i64[s0]
  %order, %counts = dsx.route %experts : (i64[s0]) -> i64[s0], i64[8]
  %sorted = dsx.dispatch %x, %order : (f32[s0, 4], i64[s0]) -> f32[s0, 4]
  // expected-error @+1 {{dsx.aten needs all of the experts' rows at once}}
  %a = dsx.aten %sorted {op = "mine::scan", args = [#dsx.operand<0>]} : f32[s0, 4]
  %y = dsx.combine %a, %order : (f32[s0, 4], i64[s0]) -> f32[s0, 4]
  dsx.output %y {index = 0} : f32[s0, 4]
}

// -----

// expected-error @unknown {{ep=2 finds nothing to split}}
dsx.parameter @w : f32[8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 8]
  %w = dsx.weight @w : f32[8]
  %y = dsx.mul %x, %w : (f32[s0, 8], f32[8]) -> f32[s0, 8]
  dsx.output %y {index = 0} : f32[s0, 8]
}
