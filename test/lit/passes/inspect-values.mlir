// RUN: dsx-opt %s --dsx-bucket-state --dsx-data-parallel --dsx-split-phases --dsx-inspect-values | FileCheck %s

dsx.parameter @w : f32[4, 4]
dsx.func @step {
  // CHECK: dsx.func @forward
  // CHECK: dsx.inspect %x {batch_dim = 0, index = 0 : i32, name = "x", op = "input"
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 4]
  // CHECK: dsx.inspect %w {{.*}}index = 1 : i32, name = "w", op = "weight"
  %w = dsx.weight @w : f32[4, 4]
  // The op by itself needs the value of s0.
  // CHECK:      %[[Y:.*]] = dsx.matmul
  // CHECK:      %[[ROWS:.*]] = dsx.constant {value = #dsx.size<s0>}
  // CHECK-NEXT: dsx.inspect %[[Y]], %x, %w, %[[ROWS]]
  // CHECK-SAME: op = "matmul", sources = array<i64: 0, 1>, text = "{{.*}}dsx.matmul
  %y = dsx.matmul %x, %w : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  // CHECK: dsx.inspect %[[Y]] {{.*}}name = "0", op = "output", sources = array<i64: 2>
  dsx.output %y {index = 0} : f32[s0, 4]

  // What was saved is known by its index in the forward.
  // CHECK: dsx.func @backward
  // CHECK: op = "cotangent"
  %dy = dsx.cotangent {index = 0} : f32[s0, 4]
  // CHECK: elementwise, {{.*}}op = "mul", sources = array<i64: 2, 4>
  %g = dsx.mul %y, %dy : f32[s0, 4]
  // CHECK: batch_dim = 1, {{.*}}moves, op = "transpose"
  %t = dsx.transpose %g {permutation = array<i64: 1, 0>} : (f32[s0, 4]) -> f32[4, s0]
  %dw = dsx.matmul %t, %dy : (f32[4, s0], f32[s0, 4]) -> f32[4, 4]
  // CHECK:     name = "w", op = "gradient"
  // CHECK-NOT: dsx.{{pack|all_reduce|accumulate}}
  dsx.gradient @w %dw : f32[4, 4]
}
