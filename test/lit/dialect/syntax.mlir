// RUN: dsx-opt --verify-only %s | dsx-opt --verify-only | FileCheck %s
// RUN: dsx-opt --verify-only --mlir-print-op-generic %s | dsx-opt --verify-only | FileCheck %s

// CHECK: dsx.mesh = #dsx.mesh<replica = 2, shard = 4>
module attributes {dsx.mesh = #dsx.mesh<replica = 2, shard = 4>} {
  // CHECK: dsx.parameter @"0.bias" {frozen} : f32[16]
  dsx.parameter @"0.bias" {frozen} : f32[16]

  dsx.func @sizes {
    // CHECK: f32[s0*s1 + s0, s1 - 1, 2*s0, floordiv(s0 + 1, 2), 0, s0]
    %a = dsx.input {index = 0} : f32[s0*(s1 + 1), -1 + s1, floordiv(4*s0, 2),
                                     floordiv(1 + s0, 2), mod(4*s0, 2), min(s0, s0 + 1)]
    // CHECK: bf16[4]{replica: partial, shard: split 0}
    %b = dsx.input {index = 1} : bf16[4]{shard: split 0, replica: partial}
  }

  dsx.func @numbers {
    // CHECK: {value = 1.0e-06}
    %a = dsx.constant {value = 1.0e-6} : f32[]
    // CHECK: {value = -16.0}
    %b = dsx.constant {value = -16.0} : f32[]
    // CHECK: {value = 0xFFF0000000000000 : f64}
    %c = dsx.constant {value = 0xFFF0000000000000 : f64} : f32[]
    // CHECK: {value = #dsx.size<s0>}
    %d = dsx.constant {value = #dsx.size<s0>} : i64[]
  }
}
