// RUN: dsx-opt --dsx-inline-blocks --mlir-print-debuginfo --mlir-print-local-scope %s | FileCheck %s

dsx.parameter @a : f32[4]
dsx.parameter @b : f32[4]

// CHECK-NOT: @Noisy
dsx.func private @Noisy {
  %w = dsx.input {index = 0} : f32[4]
  %r = dsx.random {stream = 0} : f32[4] loc("noise"("net.py":3:0))
  %y = dsx.mul %w, %r : f32[4]
  dsx.output %y {index = 0} : f32[4]
  %dy = dsx.cotangent {index = 0} : f32[4]
  %dw = dsx.mul %dy, %r : f32[4] loc("grad"("noise"("net.py":3:0)))
  dsx.input_grad %dw {index = 0} : f32[4]
}

// Each instance has its own stream and path. No gradient reaches the second.
// CHECK-LABEL: dsx.func @step
// CHECK:      %[[R:.*]] = dsx.random {stream = 0} : f32[4] loc("layers.0.noise"("net.py":3:0))
// CHECK:      dsx.random {stream = 1} : f32[4] loc("layers.1.noise"
// CHECK:      %[[DW:.*]] = dsx.mul %cotangent, %[[R]] : f32[4] loc("grad"("layers.0.noise"
// CHECK-NEXT: dsx.gradient @a %[[DW]]
// CHECK-NOT:  dsx.gradient
dsx.func @step {
  %a = dsx.weight @a : f32[4]
  %b = dsx.weight @b : f32[4]
  %first, %x = dsx.call @Noisy %a {path = "layers.0"} : (f32[4]) -> call, f32[4]
  %second, %y = dsx.call @Noisy %b {path = "layers.1"} : (f32[4]) -> call, f32[4]
  dsx.output %x {index = 0} : f32[4]
  dsx.output %y {index = 1} : f32[4]
  %dx = dsx.cotangent {index = 0} : f32[4]
  %db = dsx.call_grad %second {outputs = array<i64>, inputs = array<i64: 0>} : (call) -> f32[4]
  %da = dsx.call_grad %first, %dx {outputs = array<i64: 0>, inputs = array<i64: 0>} : (call, f32[4]) -> f32[4]
  dsx.gradient @a %da : f32[4]
  dsx.gradient @b %db : f32[4]
}
