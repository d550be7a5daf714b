// RUN: dsx-opt %s --split-input-file --verify-diagnostics --dsx-pin-rounding --dsx-simplify | FileCheck %s

// CHECK: module attributes {dsx.reproducible}
dsx.parameter @tied : f32[8, 4]
dsx.parameter @shared : f32[4, 4]
dsx.func @step {
  %i = dsx.input {index = 0} : i64[s0]
  %x = dsx.input {index = 1} : f32[s0, 4]
  // CHECK: dsx.aten {{.*}}dsx.stream = 0
  %y = dsx.aten %x {op = "aten::poisson", args = [#dsx.operand<0>, unit], effects} : f32[s0, 4]
  dsx.output %y {index = 0} : f32[s0, 4]
  %dy = dsx.cotangent {index = 0} : f32[s0, 4]
  %z = dsx.input {index = 2} : f32[8, s0]
  %turned = dsx.transpose %x {permutation = array<i64: 1, 0>} : (f32[s0, 4]) -> f32[4, s0]

  // The lookups of a tied embedding are a term of their own.
  // CHECK:      %[[HEAD:.*]] = dsx.matmul {{.*}} {dsx.transposed = array<i64>}
  // CHECK-NEXT: %[[ROWS:.*]] = dsx.embedding_grad %{{[^,]*}}, %{{[^,]*}} :
  // CHECK-NEXT: dsx.gradient @tied %[[HEAD]]
  // CHECK-NEXT: dsx.gradient @tied %[[ROWS]]
  %head = dsx.matmul %z, %dy : (f32[8, s0], f32[s0, 4]) -> f32[8, 4]
  %both = dsx.embedding_grad %dy, %i, %head : (f32[s0, 4], i64[s0], f32[8, 4]) -> f32[8, 4]
  dsx.gradient @tied %both : f32[8, 4]

  // Any other sum stays as it is: no matmul comes to add by itself.
  // CHECK-COUNT-2: dsx.matmul {{.*}} {dsx.transposed = array<i64: 0>}
  // CHECK-NEXT:    %[[SUM:.*]] = dsx.add
  // CHECK-NEXT:    dsx.gradient @shared %[[SUM]]
  %first = dsx.matmul %turned, %dy : (f32[4, s0], f32[s0, 4]) -> f32[4, 4]
  %second = dsx.matmul %turned, %y : (f32[4, s0], f32[s0, 4]) -> f32[4, 4]
  %sum = dsx.add %first, %second : f32[4, 4]
  dsx.gradient @shared %sum : f32[4, 4]
}

// -----

// expected-error @+1 {{`wide` is 'f64'; train it in float32}}
dsx.parameter @wide : f64[4]
