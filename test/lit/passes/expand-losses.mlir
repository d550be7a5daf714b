// RUN: dsx-opt --dsx-expand-losses --dsx-simplify --dsx-fuse %s | FileCheck %s

// No kernel of the forward stores anything as large as the logits.
// CHECK-LABEL: @forward
// CHECK:     dsx.aten {{.*}} op = "aten::gather"
// CHECK:     dsx.fusion ({{.*}}%logits{{.*}}) -> f32[s0, 1] where
// CHECK:     dsx.reduce {{.*}} kind = "max"
// CHECK:     dsx.reduce {{.*}} kind = "sum"
// CHECK-NOT: dsx.fusion
dsx.func @forward {
  %logits = dsx.input {index = 0, name = "logits"} : f32[s0, 99]
  %targets = dsx.input {index = 1} : i64[s0]
  %loss, %lse = dsx.cross_entropy %logits, %targets {ignore = -100} : (f32[s0, 99], i64[s0]) -> f32[s0], f32[s0]
  dsx.output %loss {index = 0} : f32[s0]
}

// CHECK-LABEL: @gradient
// CHECK:      %[[G:.*]] = dsx.fusion ({{.*}}%logits{{.*}}) -> bf16[s0, 99] where
// CHECK:      dsx.exp {{.*}} : f32[s0, 99]
// CHECK:      dsx.yield
// CHECK-NEXT: }
// CHECK-NEXT: dsx.output %[[G]]
dsx.func @gradient {
  %logits = dsx.input {index = 0, name = "logits"} : bf16[s0, 99]
  %targets = dsx.input {index = 1} : i64[s0]
  %rows = dsx.input {index = 2} : f32[s0]
  %grad = dsx.cross_entropy_grad %rows, %rows, %logits, %targets {ignore = -100}
      : (f32[s0], f32[s0], bf16[s0, 99], i64[s0]) -> bf16[s0, 99]
  dsx.output %grad {index = 0} : bf16[s0, 99]
}
