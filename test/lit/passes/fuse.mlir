// RUN: dsx-opt --dsx-fuse %s | FileCheck %s

// A norm is one kernel, which also stores the row statistic that is saved.
// CHECK-LABEL: @norm
// CHECK:      %[[F:.*]]:2 = dsx.fusion (%{{.*}} = %x) : (f32[s0, 8]) -> f32[s0, 1], f32[s0, 8]
// CHECK:      dsx.yield
// CHECK-NEXT: }
// CHECK-NEXT: dsx.save %[[F]]#0
// CHECK-NEXT: dsx.output %[[F]]#1
dsx.func @norm {
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 8]
  %a = dsx.mul %x, %x : f32[s0, 8]
  %b = dsx.reduce %a {kind = "sum", dims = array<i64: 1>} : (f32[s0, 8]) -> f32[s0, 1]
  %c = dsx.rsqrt %b : f32[s0, 1]
  dsx.save %c {index = 0} : f32[s0, 1]
  %d = dsx.mul %x, %c : (f32[s0, 8], f32[s0, 1]) -> f32[s0, 8]
  dsx.output %d {index = 0} : f32[s0, 8]
}

// Fusing the first op with the last would make a cycle through the matmul.
// CHECK-LABEL: @around_a_matmul
// CHECK: %[[A:.*]] = dsx.fusion
// CHECK: %[[M:.*]] = dsx.matmul %[[A]]
// CHECK: dsx.fusion (%{{.*}} = %[[A]], %{{.*}} = %[[M]])
dsx.func @around_a_matmul {
  %x = dsx.input {index = 0} : f32[8, 8]
  %a = dsx.neg %x : f32[8, 8]
  %m = dsx.matmul %a, %a : f32[8, 8]
  %b = dsx.add %a, %m : f32[8, 8]
  dsx.output %b {index = 0} : f32[8, 8]
}

// A costly op is not repeated for each row, and rows and columns do not mix.
// CHECK-LABEL: @apart
// CHECK: dsx.fusion {{.*}} : f32[8] where
// CHECK: dsx.fusion {{.*}} -> f32[s0, 8], f32[1, 8] where
// CHECK: dsx.fusion {{.*}} -> f32[s0, 1] where
dsx.func @apart {
  %x = dsx.input {index = 0} : f32[s0, 8]
  %w = dsx.input {index = 1} : f32[8]
  %e = dsx.exp %w : f32[8]
  %a = dsx.mul %x, %e : (f32[s0, 8], f32[8]) -> f32[s0, 8]
  %columns = dsx.reduce %a {kind = "sum", dims = array<i64: 0>} : (f32[s0, 8]) -> f32[1, 8]
  %rows = dsx.reduce %a {kind = "sum", dims = array<i64: 1>} : (f32[s0, 8]) -> f32[s0, 1]
  dsx.output %columns {index = 0} : f32[1, 8]
  dsx.output %rows {index = 1} : f32[s0, 1]
}

// A matmul parts the two gradients, but the second needs nothing from it.
// CHECK-LABEL: @hoisted
// CHECK:      dsx.saved
// CHECK-NEXT: %[[F:.*]]:2 = dsx.fusion
// CHECK:      dsx.matmul %[[F]]#0
// CHECK-NOT:  dsx.fusion
// CHECK:      dsx.output %[[F]]#1
dsx.func @hoisted {
  %x = dsx.input {index = 0} : f32[8, 8]
  %s = dsx.sigmoid %x : f32[8, 8]
  %a = dsx.mul %s, %x : f32[8, 8]
  %m = dsx.matmul %a, %x : f32[8, 8]
  dsx.output %m {index = 0} : f32[8, 8]
  %y = dsx.saved {index = 0} : f32[8, 8]
  %b = dsx.mul %s, %y : f32[8, 8]
  dsx.output %b {index = 1} : f32[8, 8]
}

// Moved up, the second result would be held beside the first.
// CHECK-LABEL: @not_hoisted
// CHECK: dsx.fusion
// CHECK: dsx.matmul
// CHECK: dsx.fusion
dsx.func @not_hoisted {
  %x = dsx.input {index = 0} : f32[8, 8]
  %s = dsx.sigmoid %x : f32[8, 8]
  %m = dsx.matmul %s, %x : f32[8, 8]
  dsx.output %m {index = 0} : f32[8, 8]
  %b = dsx.neg %s : f32[8, 8]
  dsx.output %b {index = 1} : f32[8, 8]
}

// The second kernel reads the 16 bits again, and no f32 tensor is stored.
// CHECK-LABEL: @computed_again
// CHECK: %[[A:.*]] = dsx.fusion (%{{.*}} = %[[X:.*]]) : bf16[8, 8] where
// CHECK: %[[M:.*]] = dsx.matmul %[[A]]
// CHECK: dsx.fusion (%{{.*}} = %[[X]], %{{.*}} = %[[M]])
// CHECK: dsx.sigmoid
dsx.func @computed_again {
  %x = dsx.saved {index = 0} : bf16[8, 8]
  %wide = dsx.cast %x : (bf16[8, 8]) -> f32[8, 8]
  %s = dsx.sigmoid %wide : f32[8, 8]
  %a = dsx.cast %s : (f32[8, 8]) -> bf16[8, 8]
  %m = dsx.matmul %a, %a : bf16[8, 8]
  %g = dsx.cast %m : (bf16[8, 8]) -> f32[8, 8]
  %b = dsx.mul %g, %s : f32[8, 8]
  dsx.output %b {index = 0} : f32[8, 8]
}

// Computing the sum again would read two tensors in place of one.
// CHECK-LABEL: @stored
// CHECK: %[[F:.*]]:2 = dsx.fusion
// CHECK: dsx.fusion (%{{.*}}, %{{.*}} = %[[F]]#0)
dsx.func @stored {
  %x = dsx.saved {index = 0} : f32[8, 8]
  %y = dsx.saved {index = 1} : f32[8, 8]
  %s = dsx.add %x, %y : f32[8, 8]
  %a = dsx.neg %s : f32[8, 8]
  %m = dsx.matmul %a, %a : f32[8, 8]
  %b = dsx.mul %m, %s : f32[8, 8]
  dsx.output %b {index = 0} : f32[8, 8]
}

// CHECK-LABEL: @pieces
// CHECK: %[[F:.*]]:2 = dsx.fusion
// CHECK: dsx.concat %[[F]]#0, %[[F]]#1
dsx.func @pieces {
  %x = dsx.input {index = 0} : f32[s0, 8]
  %a = dsx.neg %x : f32[s0, 8]
  %b = dsx.exp %x : f32[s0, 8]
  %c = dsx.concat %a, %b {dim = 1} : (f32[s0, 8], f32[s0, 8]) -> f32[s0, 16]
  dsx.output %c {index = 0} : f32[s0, 16]
}

// The product with %m moves to both of its users, and leaves only a copy of the
// exponential in its group. That must not come before the fusion that it reads.
// CHECK-LABEL: @emptied
// CHECK: dsx.fusion
// CHECK: dsx.matmul
dsx.func @emptied {
  %x = dsx.saved {index = 0} : f32[8, 8]
  %p = dsx.saved {index = 1} : f32[4, 8, 8]
  %q = dsx.saved {index = 2} : f32[4, 8, 8]
  %r = dsx.saved {index = 3} : f32[1, 8]
  %a = dsx.neg %x : f32[8, 8]
  %y = dsx.exp %a : f32[8, 8]
  %z = dsx.neg %a : f32[8, 8]
  %k = dsx.matmul %a, %z : f32[8, 8]
  %m = dsx.matmul %r, %k : (f32[1, 8], f32[8, 8]) -> f32[1, 8]
  %c = dsx.mul %y, %m : (f32[8, 8], f32[1, 8]) -> f32[8, 8]
  %d = dsx.mul %c, %p : (f32[8, 8], f32[4, 8, 8]) -> f32[4, 8, 8]
  dsx.output %d {index = 0} : f32[4, 8, 8]
  %e = dsx.add %c, %q : (f32[8, 8], f32[4, 8, 8]) -> f32[4, 8, 8]
  dsx.output %e {index = 1} : f32[4, 8, 8]
}
