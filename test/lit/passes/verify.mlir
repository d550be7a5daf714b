// RUN: dsx-opt --dsx-verify --split-input-file --verify-diagnostics %s

// A missing reduction.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  // expected-note @+1 {{declared here}}
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
    // expected-error @+1 {{gradients must be reduced once over each axis}}
    dsx.accumulate @b %p {scale = 0.5} : f32[16]{dp: partial}
  }
}

// -----

// A doubled one.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
    %t = dsx.all_reduce %p {axis = "dp"} : (f32[16]{dp: partial}) -> token<f32[16]>
    %s = dsx.wait %t : (token<f32[16]>) -> f32[16]
    // expected-error @+1 {{needs an operand of type f32[16]{dp: partial}, not f32[16]}}
    %u = dsx.all_reduce %s {axis = "dp"} : (f32[16]) -> token<f32[16]>
  }
}

// -----

// A sum in the place of the mean.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
    %t = dsx.all_reduce %p {axis = "dp"} : (f32[16]{dp: partial}) -> token<f32[16]>
    %s = dsx.wait %t : (token<f32[16]>) -> f32[16]
    // expected-error @+1 {{must scale by 1/2}}
    dsx.accumulate @b %s {scale = 1.0} : f32[16]
  }
}

// -----

// Gradients that count twice.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
    %t = dsx.all_reduce %p {axis = "dp"} : (f32[16]{dp: partial}) -> token<f32[16]>
    %s = dsx.wait %t : (token<f32[16]>) -> f32[16]
    dsx.accumulate @b %s {scale = 0.5} : f32[16]
    // expected-error @+1 {{adds to its bucket a second time}}
    dsx.accumulate @b %s {scale = 0.5} : f32[16]
  }
}

// -----

// Gradients that are lost.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    // expected-error @+1 {{packs gradients that are never accumulated}}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
  }
}

// -----

// A collective that nobody waits for.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
    // expected-error @+1 {{must be awaited exactly once}}
    %t = dsx.all_reduce %p {axis = "dp"} : (f32[16]{dp: partial}) -> token<f32[16]>
  }
}

// -----

// A function of a pending sum.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    %p = dsx.pack @b %g {members = [@w]} : (f32[16]{dp: varying}) -> f32[16]{dp: partial}
    // expected-error @+1 {{uses a sum that is still pending}}
    %e = dsx.exp %p : f32[16]{dp: partial}
  }
}

// -----

// A rank's own values passed off as everyone's.
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.parameter @w : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @backward {
    %g = dsx.cotangent {index = 0} : f32[16]{dp: varying}
    // expected-error @+1 {{so its results must too}}
    %e = dsx.neg %g : (f32[16]{dp: varying}) -> f32[16]
  }
}

// -----

// The product of two sums is not the sum of the ranks' products.
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @forward {
    %x = dsx.input {index = 0} : f32[4, 4]{tp: varying}
    %p = dsx.matmul %x, %x : (f32[4, 4]{tp: varying}, f32[4, 4]{tp: varying}) -> f32[4, 4]{tp: partial}
    // expected-error @+1 {{uses a sum that is still pending}}
    %e = dsx.mul %p, %p : f32[4, 4]{tp: partial}
  }
}

// -----

// The sum of what is no longer pending.
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @forward {
    %x = dsx.input {index = 0} : f32[4]
    // expected-error @+1 {{which is no pending sum over "tp"}}
    %t = dsx.all_reduce %x {activation, axis = "tp"} : (f32[4]) -> token<f32[4]>
    %s = dsx.wait %t : (token<f32[4]>) -> f32[4]
  }
}

// -----

// A product of pieces that passes for whole.
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @forward {
    %x = dsx.input {index = 0} : f32[4, 4]{tp: varying}
    // expected-error @+1 {{varies over "tp", so its results cannot be replicated}}
    %y = dsx.matmul %x, %x : (f32[4, 4]{tp: varying}, f32[4, 4]{tp: varying}) -> f32[4, 4]
  }
}

// -----

// A bias that each rank would add.
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @forward {
    %x = dsx.input {index = 0} : f32[4]{tp: partial}
    %b = dsx.input {index = 1} : f32[4]
    // expected-error @+1 {{uses a sum that is still pending over "tp"}}
    %y = dsx.add %x, %b : (f32[4]{tp: partial}, f32[4]) -> f32[4]{tp: partial}
  }
}

// -----

// A term that is taken for the sum after it was saved.
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @forward {
    %x = dsx.input {index = 0} : f32[4]{tp: partial}
    dsx.save %x {index = 0} : f32[4]{tp: partial}
  }
  dsx.func @backward {
    // expected-error @+1 {{is given f32[4]{tp: partial}, not f32[4]}}
    %x = dsx.saved {index = 0} : f32[4]
  }
}

// -----

// A weight from another bucket of the same size.
module {
  dsx.parameter @v : f32[16]
  dsx.parameter @w : f32[16]
  dsx.bucket @a {members = [@v], offsets = array<i64: 0>} : f32[16]
  dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[16]
  dsx.func @forward {
    %a = dsx.read @a : f32[16]
    // expected-error @+1 {{is for @w, but takes other elements, from @a}}
    %w = dsx.unpack @w %a {offset = 0} : (f32[16]) -> f32[16]
  }
}

// -----

// Nothing but its place keeps an op from running before its size is known.
module {
  dsx.func @forward {
    %mask = dsx.input {index = 0} : i64[1, 8]
    // expected-error @+1 {{comes before the size 0 is measured}}
    %ones = dsx.constant {value = 1.0} : f32[measured(0, 8)]
    %positions = dsx.measure %mask : (i64[1, 8]) -> i64[measured(0, 8)]
  }
}
