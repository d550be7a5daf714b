// RUN: dsx-opt --verify-only --split-input-file --verify-diagnostics %s

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %b = dsx.input {index = 1} : f32[3]
  // expected-error @+1 {{cannot broadcast f32[3] against f32[s0, 4]}}
  %y = dsx.add %x, %b : (f32[s0, 4], f32[3]) -> f32[s0, 4]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %b = dsx.input {index = 1} : i64[4]
  // expected-error @+1 {{needs an operand of type f32[4], not i64[4]}}
  %y = dsx.add %x, %b : (f32[s0, 4], i64[4]) -> f32[s0, 4]
}

// -----

dsx.func @step {
  %b = dsx.input {index = 1} : i64[4]
  // expected-error @+1 {{needs floating-point elements, not 'i64'}}
  %y = dsx.exp %b : i64[4]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{turns 4*s0 elements into 3*s0}}
  %y = dsx.reshape %x : (f32[s0, 4]) -> f32[3*s0]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{needs a permutation of 2 dimensions}}
  %y = dsx.transpose %x {permutation = array<i64: 0, 2>} : f32[s0, 4]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{takes 3 elements from 2 on, of 4}}
  %y = dsx.slice %x {dim = 1, start = #dsx.size<2>} : (f32[s0, 4]) -> f32[s0, 3]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{names dimension 2, which f32[s0, 4] does not have}}
  %y = dsx.reduce %x {kind = "sum", dims = array<i64: 2>} : f32[s0, 4]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{needs a right operand of type f32[4, 4], not f32[s0, 4]}}
  %y = dsx.matmul %x, %x : f32[s0, 4]
}

// -----

dsx.func @step {
  %q = dsx.input {index = 1} : f32[1, 4, 2, 8]
  %k = dsx.input {index = 2} : f32[1, 3, 2, 8]
  // expected-error @+1 {{cannot share 3 key heads among 4 heads}}
  %y, %l = dsx.attention %q, %k, %k {scale = 1.0} : (f32[1, 4, 2, 8], f32[1, 3, 2, 8], f32[1, 3, 2, 8]) -> f32[1, 4, 2, 8], f32[1, 4, 2]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{has no operand 1}}
  %y = dsx.aten %x {op = "aten::relu", args = [#dsx.operand<1>]} : f32[s0, 4]
}

// -----

dsx.func @step {
  // expected-error @+1 {{names @missing, which is not a dsx.parameter}}
  %w = dsx.weight @missing : f32[4]
}

// -----

dsx.func @step {
  // expected-error @+1 {{refers to output 3, which does not exist}}
  %c = dsx.cotangent {index = 3} : f32[]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{belongs in the backward}}
  dsx.input_grad %x {index = 0} : f32[s0, 4]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{which the mesh #dsx.mesh<> does not have}}
  %t = dsx.all_reduce %x {axis = "dp"} : (f32[s0, 4]) -> token<f32[s0, 4]>
}

// -----

dsx.func @step {
  // expected-error @+1 {{has no attribute "dimm"}}
  %y = dsx.iota {dimm = 0} : i64[4]
}

// -----

dsx.func @step {
  // expected-error @+1 {{unknown size 'batch'}}
  %y = dsx.input {index = 1} : f32[batch]
}

// -----

dsx.func @step {
  // expected-error @+1 {{this size divides by zero}}
  %y = dsx.input {index = 1} : f32[mod(s0, 0)]
}

// -----

dsx.func @step {
  // expected-error @+1 {{a size cannot be negative}}
  %y = dsx.input {index = 1} : f32[-1]
}

// -----

dsx.func @step {
  // expected-error @+1 {{this tensor is too large}}
  %y = dsx.input {index = 1} : f32[4294967296, 4294967296]
}

// -----

dsx.func @step {
  // expected-error @+1 {{unsupported element type}}
  %y = dsx.input {index = 1} : i7[4]
}

// -----

dsx.func @step {
  // expected-error @+1 {{there is no dimension 1}}
  %y = dsx.input {index = 1} : f32[4]{dp: split 1}
}

// -----

// expected-error @+1 {{needs a rank and a start for each stage}}
dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a"]}

// -----

// expected-error @+1 {{needs 4 times for each stage}}
dsx.pipeline {fixed, schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}

// -----

// expected-error @+1 {{must follow a dsx.pipeline that has its rank}}
dsx.schedule {rank = 0, idle_percent = 0, timeline = "", steps = "F0.0"}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
// expected-error @+1 {{needs steps such as}}
dsx.schedule {rank = 0, idle_percent = 0, timeline = "", steps = "F0"}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
// expected-error @+1 {{has no stage for >F1.0}}
dsx.schedule {rank = 1, idle_percent = 0, timeline = "", steps = ">F1.0"}

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
// expected-error @+1 {{needs stages of a dsx.pipeline, in rising order}}
dsx.parameter @w {stages = array<i64: 2>} : f32[64]

// -----

dsx.pipeline {schedule = "1f1b", ranks = array<i64: 0, 1>, starts = ["a", "b"]}
dsx.parameter @w : f32[64]
// expected-error @+1 {{must be `accumulated` if it has several stages}}
dsx.bucket @b {members = [@w], offsets = array<i64: 0>, stages = array<i64: 0, 1>} : f32[64]

// -----

dsx.func @forward {
  // expected-error @+1 {{belongs in a stage of a dsx.pipeline}}
  %x = dsx.receive {index = 0} : f32[8]
}

// -----

// expected-error @+1 {{a split needs the axis sp, tp or ep}}
dsx.parameter @w {splits = [#dsx.split<dp = 2, dim 0, [8 of 1]>]} : f32[8]

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  // expected-error @+1 {{cannot apply #dsx.split<tp = 2, dim 1, [5 of 1]> to a shape of [s0, 4]}}
  %y = dsx.pin %x {split = #dsx.split<tp = 2, dim 1, [5 of 1]>} : f32[s0, 4]
}

// -----

module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0]{tp: partial}
    // expected-error @+1 {{yields f32[piece(s0, 2, tp)], not f32[s0]}}
    %y = dsx.reshard %x {axis = "tp", sums, to = #dsx.split<tp = 2, dim 0, [s0 of 1]>} : (f32[s0]{tp: partial}) -> f32[s0]
  }
}

// -----

module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[8]
    // expected-error @+1 {{takes a piece or a pending sum to a piece, not both or neither}}
    %y = dsx.reshard %x {axis = "tp", to = #dsx.split<tp = 2, dim 0, [8 of 1]>} : (f32[8]) -> f32[4]
  }
}

// -----

module attributes {dsx.mesh = #dsx.mesh<ep = 2>} {
  dsx.func @step {
    %x = dsx.input {index = 0} : f32[s0, 4]
    %n = dsx.input {index = 1} : i64[3, 4]
    // expected-error @+1 {{needs counts of type i64[2, 4], not i64[3, 4]}}
    %y = dsx.migrate %x, %n, %n, %x {axis = "ep"} : (f32[s0, 4], i64[3, 4], i64[3, 4], f32[s0, 4]) -> f32[s0, 4]
  }
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %w = dsx.input {index = 1} : f32[8, 4, 6]
  %n = dsx.input {index = 2} : i64[7]
  // expected-error @+1 {{needs weights of type f32[7, 4, 6], not f32[8, 4, 6]}}
  %y = dsx.grouped_matmul %x, %w, %n : (f32[s0, 4], f32[8, 4, 6], i64[7]) -> f32[s0, 6]
}

// -----

dsx.func @step {
  %n = dsx.input {index = 0} : i64[2, 4]
  // expected-error @+1 {{needs a result of a measured length}}
  %y = dsx.measure %n : (i64[2, 4]) -> i64[s0]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[4, 2]
  // expected-error @+1 {{cannot read f32[4, 2] as ui8[4, 4]}}
  %y = dsx.reinterpret %x : (f32[4, 2]) -> ui8[4, 4]
}

// -----

module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.func @step {
    %x = dsx.input {index = 0} : ui8[3, 4]
    // expected-error @+1 {{or an entry for each rank}}
    %t = dsx.all_to_all %x {axis = "dp"} : (ui8[3, 4]) -> token<ui8[3, 4]>
  }
}

// -----

dsx.func @update {
  %s = dsx.input {index = 0} : f64[9]
  %c = dsx.input {index = 1} : f32[]
  %w = dsx.input {index = 2} : f32[8]
  // expected-error @+1 {{has no rule "sgd"}}
  %r:3 = dsx.frozen_step %s, %c, %w, %w, %w, %w {rule = "sgd", width = 32}
      : (f64[9], f32[], f32[8], f32[8], f32[8], f32[8]) -> f32[8], f32[8], f32[8]
}

// -----

dsx.func @step {
  %x = dsx.input {index = 0} : f32[4]
  // expected-error @+1 {{has 2 weights among 1 operands}}
  %ticket, %y = dsx.eager %x {index = 0, weights = 2} : (f32[4]) -> i1[], f32[4]
}
