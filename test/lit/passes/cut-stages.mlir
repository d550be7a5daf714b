// RUN: split-file %s %t
// RUN: dsx-opt --dsx-cut-stages %t/chain.mlir | FileCheck %s --check-prefix=COST
// RUN: dsx-opt --dsx-cut-stages=cut-at=b %t/chain.mlir | FileCheck %s --check-prefix=NAMED
// RUN: dsx-opt --dsx-cut-stages=ranks=3 %t/skip.mlir | FileCheck %s --check-prefix=SKIP
// RUN: dsx-opt --dsx-cut-stages=cut-at=last %t/tied.mlir | FileCheck %s --check-prefix=TIED
// RUN: dsx-opt --dsx-cut-stages %t/shared.mlir | FileCheck %s --check-prefix=SHARED
// RUN: dsx-opt --dsx-cut-stages %t/joined.mlir | FileCheck %s --check-prefix=JOINED
// RUN: dsx-opt --dsx-cut-stages %t/held.mlir | FileCheck %s --check-prefix=HELD
// RUN: dsx-opt --dsx-cut-stages=cut-at=last %t/eager.mlir | FileCheck %s --check-prefix=EAGER
// RUN: not dsx-opt --dsx-cut-stages=schedule=zbv %t/chain.mlir 2>&1 | FileCheck %s --check-prefix=MANY
// RUN: not dsx-opt --dsx-cut-stages=cut-at=tail %t/chain.mlir 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// MANY:    error: the pipeline has 4 stages, but this model can be cut into at most 3
// UNKNOWN: error: cut_at names `tail`, which is not a module

//--- chain.mlir
// The wide last layer gets a stage to itself, unless a name says otherwise.
// COST:      dsx.mesh = #dsx.mesh<pp = 2>
// COST-NEXT: dsx.pipeline {ranks = array<i64: 0, 1>, schedule = "1f1b", starts = ["a", "head"]}
// COST-NEXT: @a {stages = array<i64: 0>}
// COST-NEXT: @b {stages = array<i64: 0>}
// COST-NEXT: @head {stages = array<i64: 1>}

// NAMED: starts = ["a", "b"]
// NAMED: @b {stages = array<i64: 1>}
dsx.parameter @a : f32[512, 512]
dsx.parameter @b : f32[512, 512]
dsx.parameter @head : f32[512, 2048]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[64, 512]
  %a = dsx.weight @a : f32[512, 512]
  %b = dsx.weight @b : f32[512, 512]
  %w = dsx.weight @head : f32[512, 2048]
  %0 = dsx.matmul %x, %a : (f32[64, 512], f32[512, 512]) -> f32[64, 512] loc("a"("m.py":1:0))
  %1 = dsx.matmul %0, %b : (f32[64, 512], f32[512, 512]) -> f32[64, 512] loc("b"("m.py":2:0))
  %2 = dsx.matmul %1, %w : (f32[64, 512], f32[512, 2048]) -> f32[64, 2048] loc("head"("m.py":3:0))
  dsx.output %2 {index = 0} : f32[64, 2048]
}

//--- skip.mlir
// The last stage needs two early values. It computes the cheap one again, and
// the one that needs a weight passes through the stage between.
// SKIP:      dsx.func @step0
// SKIP:        %[[FIRST:.*]] = dsx.matmul
// SKIP-NEXT:   dsx.send %[[FIRST]] {index = 0}
// SKIP:      dsx.func @step1
// SKIP:        %message0 = dsx.receive {index = 0}
// SKIP:        dsx.send %message0 {index = 0}
// SKIP:      dsx.func @step2
// SKIP:        %message0 = dsx.receive {index = 0}
// SKIP:        dsx.add %{{.*}}, %message0
// SKIP-NEXT:   dsx.input
// SKIP-NEXT:   dsx.exp
dsx.parameter @a : f32[8, 8]
dsx.parameter @b : f32[8, 8]
dsx.parameter @c : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %a = dsx.weight @a : f32[8, 8]
  %b = dsx.weight @b : f32[8, 8]
  %c = dsx.weight @c : f32[8, 8]
  %mask = dsx.exp %x : f32[8, 8]
  %0 = dsx.matmul %mask, %a : f32[8, 8]
  %1 = dsx.matmul %0, %b : f32[8, 8]
  %2 = dsx.matmul %1, %c : f32[8, 8]
  %3 = dsx.add %2, %0 : f32[8, 8]
  %4 = dsx.mul %3, %mask : f32[8, 8]
  dsx.output %4 {index = 0} : f32[8, 8]
}

//--- tied.mlir
// Both stages hold the weight, and each gives its own term of the gradient.
// Backward ops follow their forward ops.
// TIED:      @w {stages = array<i64: 0, 1>}
// TIED:      dsx.func @step0
// TIED:        dsx.receive {gradient, index = 1}
// TIED:        %[[DG:.*]] = dsx.matmul %{{.*}}, %v
// TIED:        %[[EARLY:.*]] = dsx.matmul %{{.*}}, %[[DG]]
// TIED-NEXT:   dsx.gradient @w %[[EARLY]]
// TIED:      dsx.func @step1
// TIED:        %[[DY:.*]] = dsx.cotangent
// TIED:        %[[LATE:.*]] = dsx.matmul %{{.*}}, %[[DY]]
// TIED:        dsx.send %{{.*}} {index = 1}
// TIED-NEXT:   dsx.gradient @w %[[LATE]]
dsx.parameter @w : f32[8, 8]
dsx.parameter @v {frozen} : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %w = dsx.weight @w : f32[8, 8]
  %v = dsx.weight @v : f32[8, 8]
  %g = dsx.matmul %x, %w : f32[8, 8]
  %h = dsx.matmul %g, %v : f32[8, 8]
  %y = dsx.matmul %h, %w : f32[8, 8] loc("last"("m.py":3:0))
  dsx.output %y {index = 0} : f32[8, 8]
  %dy = dsx.cotangent {index = 0} : f32[8, 8]
  %late = dsx.matmul %h, %dy : f32[8, 8]
  %dh = dsx.matmul %dy, %w : f32[8, 8]
  %dg = dsx.matmul %dh, %v : f32[8, 8]
  %early = dsx.matmul %x, %dg : f32[8, 8]
  %dw = dsx.add %late, %early : f32[8, 8]
  dsx.gradient @w %dw : f32[8, 8]
}

//--- shared.mlir
// No stage is left empty, even where that would spare a costly message.
// SHARED: dsx.func @step0
// SHARED:   dsx.matmul
// SHARED: dsx.func @step1
// SHARED:   dsx.matmul
dsx.parameter @w : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %w = dsx.weight @w : f32[8, 8]
  %h = dsx.matmul %x, %w : f32[8, 8]
  %y = dsx.matmul %h, %w : f32[8, 8]
  dsx.output %y {index = 0} : f32[8, 8]
}

//--- eager.mlir
// The backward of an eager module stays with its forward, though moving it
// would spare a message.
// EAGER: dsx.func @step0
// EAGER:   dsx.matmul
// EAGER: dsx.func @step1
// EAGER:   %[[T:.*]], %{{.*}} = dsx.eager
// EAGER:   %[[DH:.*]] = dsx.eager_grad %[[T]]
// EAGER:   dsx.send %[[DH]]
dsx.parameter @w : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %w = dsx.weight @w : f32[8, 8]
  %h = dsx.matmul %x, %w : f32[8, 8]
  %ticket, %y = dsx.eager %h {index = 0, weights = 0}
      : (f32[8, 8]) -> i1[], f32[] loc("last"("m.py":3:0))
  dsx.output %y {index = 0} : f32[]
  %dy = dsx.cotangent {index = 0} : f32[]
  %dh = dsx.eager_grad %ticket, %dy {index = 0, weights = 0}
      : (i1[], f32[]) -> f32[8, 8]
  %dw = dsx.matmul %x, %dh : f32[8, 8]
  dsx.gradient @w %dw : f32[8, 8]
}

//--- joined.mlir
// A cut between the children of an eager parent is not free, so the work is
// shared evenly.
// JOINED: dsx.func @step0
// JOINED-COUNT-2: dsx.matmul
// JOINED: dsx.func @step1
// JOINED-COUNT-2: dsx.matmul
dsx.parameter @w : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %z = dsx.input {index = 1} : f32[8, 8]
  %w = dsx.weight @w : f32[8, 8]
  %g = dsx.matmul %x, %w : f32[8, 8]
  %h = dsx.matmul %g, %w : f32[8, 8]
  %y = dsx.matmul %h, %w : f32[8, 8]
  dsx.output %y {index = 0} : f32[8, 8]
  %last = dsx.matmul %z, %w : f32[8, 8]
  dsx.output %last {index = 1} : f32[8, 8]
}

//--- held.mlir
// An earlier compile has given @a to both stages. Both use it, though at these
// sizes the wide last layer would be better off alone.
// HELD:      dsx.func @step0
// HELD:        dsx.weight @a
// HELD:      dsx.func @step1
// HELD:        dsx.weight @a
dsx.parameter @a : f32[512, 512]
dsx.parameter @head : f32[512, 4096]
dsx.pipeline {ranks = array<i64: 0, 1>, schedule = "1f1b", starts = ["", ""]}
dsx.bucket @bucket0 {accumulated, fixed, members = [@a], offsets = array<i64: 0>, stages = array<i64: 0, 1>} : f32[262144]
dsx.bucket @bucket1 {accumulated, fixed, members = [@head], offsets = array<i64: 0>, stages = array<i64: 1>} : f32[2097152]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[64, 512]
  %a = dsx.weight @a : f32[512, 512]
  %w = dsx.weight @head : f32[512, 4096]
  %0 = dsx.matmul %x, %a : (f32[64, 512], f32[512, 512]) -> f32[64, 512]
  %1 = dsx.matmul %0, %a : (f32[64, 512], f32[512, 512]) -> f32[64, 512]
  %2 = dsx.matmul %1, %w : (f32[64, 512], f32[512, 4096]) -> f32[64, 4096]
  dsx.output %2 {index = 0} : f32[64, 4096]
}
