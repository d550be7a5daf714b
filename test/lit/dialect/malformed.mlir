// RUN: dsx-opt --verify-only --split-input-file --verify-diagnostics %s | FileCheck %s

// What no pass writes, and a parser or verifier must not trust.

// expected-error @+1 {{a name cannot be empty}}
dsx.parameter @"" : f32[]

// -----

// expected-error @+1 {{needs stages of a dsx.pipeline}}
dsx.parameter @a {stages = array<i64: 0>} : f32[]
"dsx.pipeline"() : () -> ()

// -----

dsx.func @step {
  // expected-error @+1 {{must be the one user of a dsx.call before it}}
  %1 = dsx.call_grad %0#1 {outputs = array<i64>, inputs = array<i64: 0>} : (call) -> f32[]
  %0:2 = "dsx.call"(%2) : (i32) -> (i32, !dsx.call)
  %2 = "builtin.unrealized_conversion_cast"() : () -> i32
}

// -----

dsx.func @step {
  %0 = dsx.input {index = 0} : f32[]
  %1 = dsx.fusion (%a = %0) : f32[] where {
    // expected-error @+1 {{cannot be fused}}
    dsx.output %a {index = 0} : f32[]
    dsx.yield %a : f32[]
  }
}

// -----

dsx.func @step {
  // expected-error @+1 {{this size overflows 64 bits}}
  %0 = dsx.input {index = 0} : f32[s0 - 9223372036854775807 - 1]
}

// -----

// CHECK: wide = 18446744073709551616 : i128
dsx.func @step {
  %0 = "dsx.input"() <{index = 0}> {wide = 18446744073709551616 : i128} : () -> !dsx.tensor<f32[]>
}
