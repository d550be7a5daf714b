// RUN: dsx-opt --dsx-recognize-attention --dsx-simplify --dsx-pack-tokens %s | FileCheck %s
// RUN: sed 's/^  dsx.output/dsx.output %y {index = 1} : f32[s0, 1, s1, 8]\n&/' %s \
// RUN:   | dsx-opt --dsx-recognize-attention --dsx-simplify --dsx-pack-tokens \
// RUN:   | FileCheck %s --check-prefix=KEPT

// The tokens are counted before anything else, and all run as one row.
// CHECK:     dsx.measure {{.*}} {bounded} {{.*}} -> i64[measured(0, s0*s1)]
// CHECK:     dsx.embedding %table, {{.*}} -> f32[1, measured(0, s0*s1), 8]
// CHECK:     dsx.attention {{.*}} -> f32[1, 1, measured(0, s0*s1), 8]
// CHECK:     dsx.cross_entropy {{.*}} -> f32[measured(0, s0*s1)]
// CHECK-NOT: f32[s0

// An output has the padding's values too.
// KEPT-NOT: measure
dsx.parameter @table : f32[9, 8]
dsx.func @step {
  %tokens = dsx.input {index = 0} : i64[s0, s1]
  %real = dsx.input {index = 1} : i1[s0, 1, 1, s1]
  %labels = dsx.input {index = 2} : i64[s0, s1]
  %table = dsx.weight @table : f32[9, 8]
  %x = dsx.embedding %table, %tokens : (f32[9, 8], i64[s0, s1]) -> f32[s0, s1, 8]
  %q = dsx.reshape %x : (f32[s0, s1, 8]) -> f32[s0, 1, s1, 8]
  %y, %l = dsx.attention %q, %q, %q, %real {scale = 1.0, causal}
      : (f32[s0, 1, s1, 8], f32[s0, 1, s1, 8], f32[s0, 1, s1, 8], i1[s0, 1, 1, s1]) -> f32[s0, 1, s1, 8], f32[s0, 1, s1]
  %logits = dsx.reshape %y : (f32[s0, 1, s1, 8]) -> f32[s0*s1, 8]
  %targets = dsx.reshape %labels : (i64[s0, s1]) -> i64[s0*s1]
  %loss, %lse = dsx.cross_entropy %logits, %targets {ignore = -100} : (f32[s0*s1, 8], i64[s0*s1]) -> f32[s0*s1], f32[s0*s1]
  %sum = dsx.reduce %loss {kind = "sum", dims = array<i64: 0>} : (f32[s0*s1]) -> f32[1]
  dsx.output %sum {index = 0} : f32[1]
}
