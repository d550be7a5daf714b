// RUN: dsx-opt --dsx-recognize-attention --dsx-simplify %s | FileCheck %s

// CHECK-LABEL: @causal_with_padding
// CHECK: %[[QUERIES:.*]] = dsx.concat {{.*}} -> i64[2, 1, s0, 3]
// CHECK: %[[KEYS:.*]] = dsx.concat {{.*}} -> i64[2, 1, s0, 3]
// CHECK: dsx.attention %q, %q, %q, %[[QUERIES]], %[[KEYS]] {causal,
dsx.func @causal_with_padding {
  %q = dsx.input {index = 0, name = "q"} : f32[2, 4, s0, 8]
  %padding = dsx.input {index = 1, name = "padding"} : i1[2, s0]
  %line = dsx.iota {dim = 0} : i64[s0]
  %rows = dsx.reshape %line : (i64[s0]) -> i64[s0, 1]
  %earlier = dsx.le %line, %rows : (i64[s0], i64[s0, 1]) -> i1[s0, s0]
  %keys = dsx.reshape %padding : (i1[2, s0]) -> i1[2, 1, 1, s0]
  %mask = dsx.and %earlier, %keys : (i1[s0, s0], i1[2, 1, 1, s0]) -> i1[2, 1, s0, s0]
  %y, %l = dsx.attention %q, %q, %q, %mask {scale = 1.0}
      : (f32[2, 4, s0, 8], f32[2, 4, s0, 8], f32[2, 4, s0, 8], i1[2, 1, s0, s0]) -> f32[2, 4, s0, 8], f32[2, 4, s0]
  dsx.output %y {index = 0} : f32[2, 4, s0, 8]
}

// A query that does not see itself is not causal.
// CHECK-LABEL: @strictly_earlier
// CHECK: dsx.attention %q, %q, %q, %{{[0-9]+}} {scale
dsx.func @strictly_earlier {
  %q = dsx.input {index = 0, name = "q"} : f32[2, 4, s0, 8]
  %keys = dsx.iota {dim = 3} : i64[1, 1, 1, s0]
  %rows = dsx.iota {dim = 2} : i64[1, 1, s0, 1]
  %mask = dsx.lt %keys, %rows : (i64[1, 1, 1, s0], i64[1, 1, s0, 1]) -> i1[1, 1, s0, s0]
  %y, %l = dsx.attention %q, %q, %q, %mask {scale = 1.0}
      : (f32[2, 4, s0, 8], f32[2, 4, s0, 8], f32[2, 4, s0, 8], i1[1, 1, s0, s0]) -> f32[2, 4, s0, 8], f32[2, 4, s0]
  dsx.output %y {index = 0} : f32[2, 4, s0, 8]
}

// CHECK-LABEL: @repeated_heads
// CHECK-NOT: dsx.broadcast
// CHECK:     dsx.attention_grad %q, %q, %lse, %q, %k, %k {{.*}} -> f32[1, 4, 3, 8], f32[1, 2, 3, 8], f32[1, 2, 3, 8]
// CHECK-NOT: dsx.reduce
dsx.func @repeated_heads {
  %q = dsx.input {index = 0, name = "q"} : f32[1, 4, 3, 8]
  %k = dsx.input {index = 1, name = "k"} : f32[1, 2, 3, 8]
  %lse = dsx.input {index = 2, name = "lse"} : f32[1, 4, 3]
  %a = dsx.reshape %k : (f32[1, 2, 3, 8]) -> f32[1, 2, 1, 3, 8]
  %b = dsx.broadcast %a : (f32[1, 2, 1, 3, 8]) -> f32[1, 2, 2, 3, 8]
  %c = dsx.reshape %b : (f32[1, 2, 2, 3, 8]) -> f32[1, 4, 3, 8]
  %dq, %dk, %dv = dsx.attention_grad %q, %q, %lse, %q, %c, %c {scale = 1.0}
      : (f32[1, 4, 3, 8], f32[1, 4, 3, 8], f32[1, 4, 3], f32[1, 4, 3, 8], f32[1, 4, 3, 8], f32[1, 4, 3, 8])
      -> f32[1, 4, 3, 8], f32[1, 4, 3, 8], f32[1, 4, 3, 8]
  %d = dsx.reshape %dk : (f32[1, 4, 3, 8]) -> f32[1, 2, 2, 3, 8]
  %e = dsx.reduce %d {kind = "sum", dims = array<i64: 2>} : (f32[1, 2, 2, 3, 8]) -> f32[1, 2, 1, 3, 8]
  dsx.output %e {index = 0} : f32[1, 2, 1, 3, 8]
}

// A window alone needs no operand.
// CHECK-LABEL: @window
// CHECK: dsx.attention %q, %q, %q {scale = 1.0, typical_keys = {{.*}}, window_left = 3, window_right = 3}
dsx.func @window {
  %q = dsx.input {index = 0, name = "q"} : f32[2, 4, s0, 8]
  %keys = dsx.iota {dim = 3} : i64[1, 1, 1, s0]
  %rows = dsx.iota {dim = 2} : i64[1, 1, s0, 1]
  %ahead = dsx.sub %keys, %rows : (i64[1, 1, 1, s0], i64[1, 1, s0, 1]) -> i64[1, 1, s0, s0]
  %apart = dsx.abs %ahead : i64[1, 1, s0, s0]
  %four = dsx.constant {value = 4} : i64[]
  %mask = dsx.lt %apart, %four : (i64[1, 1, s0, s0], i64[]) -> i1[1, 1, s0, s0]
  %y, %l = dsx.attention %q, %q, %q, %mask {scale = 1.0}
      : (f32[2, 4, s0, 8], f32[2, 4, s0, 8], f32[2, 4, s0, 8], i1[1, 1, s0, s0]) -> f32[2, 4, s0, 8], f32[2, 4, s0]
  dsx.output %y {index = 0} : f32[2, 4, s0, 8]
}

// CHECK-LABEL: @written_out
// CHECK-NOT: dsx.matmul
// CHECK:     dsx.attention {{.*}} {scale = 0.5, softcap = 0.5}
// CHECK-NOT: dsx.matmul
dsx.func @written_out {
  %q = dsx.input {index = 0, name = "q"} : f32[2, 5, 8]
  %k = dsx.input {index = 1, name = "k"} : f32[2, 8, 5]
  %flat = dsx.matmul %q, %k : (f32[2, 5, 8], f32[2, 8, 5]) -> f32[2, 5, 5]
  %raw = dsx.reshape %flat : (f32[2, 5, 5]) -> f32[1, 2, 5, 5]
  %soft = dsx.tanh %raw : f32[1, 2, 5, 5]
  %half = dsx.constant {value = 0.5} : f32[]
  %x = dsx.mul %soft, %half : (f32[1, 2, 5, 5], f32[]) -> f32[1, 2, 5, 5]
  %top = dsx.reduce %x {kind = "max", dims = array<i64: 3>} : (f32[1, 2, 5, 5]) -> f32[1, 2, 5, 1]
  %low = dsx.sub %x, %top : (f32[1, 2, 5, 5], f32[1, 2, 5, 1]) -> f32[1, 2, 5, 5]
  %e = dsx.exp %low : f32[1, 2, 5, 5]
  %sum = dsx.reduce %e {kind = "sum", dims = array<i64: 3>} : (f32[1, 2, 5, 5]) -> f32[1, 2, 5, 1]
  %p = dsx.div %e, %sum : (f32[1, 2, 5, 5], f32[1, 2, 5, 1]) -> f32[1, 2, 5, 5]
  %weights = dsx.reshape %p : (f32[1, 2, 5, 5]) -> f32[2, 5, 5]
  %y = dsx.matmul %weights, %q : (f32[2, 5, 5], f32[2, 5, 8]) -> f32[2, 5, 8]
  dsx.output %y {index = 0} : f32[2, 5, 8]
}
