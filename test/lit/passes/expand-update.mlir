// RUN: dsx-opt --dsx-expand-update --dsx-verify %s | FileCheck %s
// RUN: dsx-opt --dp=2 --emit=listing %s | FileCheck %s --check-prefix=PROGRAM

// The split gradients share one all-reduce, and the whole one counts once.
// CHECK:     dsx.add %{{.*}} : f64[1]{dp: partial}
// CHECK:     dsx.all_reduce
// CHECK-NOT: dsx.all_reduce
// CHECK-NOT: dsx.adam

// One kernel clips and updates the weight and both moments, in place.
// PROGRAM:     kernel_{{.*}} -> input{{[456]}}, input{{[456]}}, input{{[456]}}
// PROGRAM-NOT: copy
module attributes {dsx.format = 1, dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.func @update {
    %g = dsx.input {index = 0, shared} : f32[s0]{dp: split 0}
    %other = dsx.input {index = 1, shared} : f32[s1]{dp: split 0}
    %whole = dsx.input {index = 2, shared} : f32[s2]
    %settings = dsx.input {index = 3, shared} : f64[6]
    %w = dsx.input {index = 4, shared} : f32[s0]{dp: split 0}
    %m = dsx.input {index = 5, shared} : f32[s0]{dp: split 0}
    %v = dsx.input {index = 6, shared} : f32[s0]{dp: split 0}
    %norm = dsx.grad_norm %g, %other, %whole : (f32[s0]{dp: split 0}, f32[s1]{dp: split 0}, f32[s2]) -> f32[]
    %limit = dsx.constant {value = 1.0} : f32[]
    %scale = dsx.clip_scale %norm, %limit : f32[]
    %w1, %m1, %v1 = dsx.adam %settings, %scale, %w, %g, %m, %v {decoupled}
        : (f64[6], f32[], f32[s0]{dp: split 0}, f32[s0]{dp: split 0}, f32[s0]{dp: split 0}, f32[s0]{dp: split 0})
        -> f32[s0]{dp: split 0}, f32[s0]{dp: split 0}, f32[s0]{dp: split 0}
    dsx.assign %w1 {index = 4} : f32[s0]{dp: split 0}
    dsx.assign %m1 {index = 5} : f32[s0]{dp: split 0}
    dsx.assign %v1 {index = 6} : f32[s0]{dp: split 0}
  }
}
