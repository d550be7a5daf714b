// RUN: dsx-opt --dsx-report-attention %s | FileCheck %s --check-prefix=CPU
// RUN: dsx-opt --dsx-report-attention=gpu %s | FileCheck %s --check-prefix=GPU

// CPU: dsx.remarks = ["PyTorch's kernels have no soft cap{{[^"]*}}"]
// GPU: dsx.remarks = ["PyTorch's kernels have no soft cap{{[^"]*}}", "flash attention needs 16 bits{{[^"]*}}"]
dsx.func @step {
  %q = dsx.input {index = 0} : f32[2, 4, s0, 8]
  %a, %l = dsx.attention %q, %q, %q {scale = 1.0, softcap = 30.0}
      : (f32[2, 4, s0, 8], f32[2, 4, s0, 8], f32[2, 4, s0, 8]) -> f32[2, 4, s0, 8], f32[2, 4, s0]
  %b, %m = dsx.attention %a, %q, %q {scale = 1.0, causal, window_left = 7}
      : (f32[2, 4, s0, 8], f32[2, 4, s0, 8], f32[2, 4, s0, 8]) -> f32[2, 4, s0, 8], f32[2, 4, s0]
  dsx.output %b {index = 0} : f32[2, 4, s0, 8]
}
