// RUN: dsx-opt --dsx-expand-update --dsx-overlap %s | FileCheck %s --implicit-check-not=frozen_step

// A block of 256 signs is 32 bytes and a scale. Both parameters' messages leave
// before either is awaited, in each of the two hops.
// CHECK:         dsx.all_to_all {{.*}} -> token<ui8[2, 2, 36]>
// CHECK-NOT:     dsx.wait
// CHECK:         dsx.all_to_all {{.*}} -> token<ui8[2, 2, 260]>
// CHECK:         dsx.all_gather {{.*}} -> token<ui8[4, 36]>
// CHECK:         dsx.all_gather {{.*}} -> token<ui8[4, 260]>
// CHECK-COUNT-2: dsx.assign
module attributes {dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.func @update {
    %settings = dsx.input {index = 0, shared} : f64[9]
    %scale = dsx.constant {value = 1.0} : f32[]
    %w = dsx.input {index = 1, shared} : f32[1000]
    %any = dsx.input {index = 2, shared} : f32[1000]
    %error = dsx.input {index = 3, shared} : f32[512]
    %signs:5 = dsx.frozen_step %settings, %scale, %w, %any, %any, %any, %any, %error {axis = "dp", rule = "adam", width = 256}
        : (f64[9], f32[], f32[1000], f32[1000], f32[1000], f32[1000], f32[1000], f32[512])
        -> f32[1000], f32[1000], f32[1000], f32[1000], f32[512]
    %bytes:3 = dsx.frozen_step %settings, %scale, %w, %any, %any, %any {axis = "dp", rule = "qadam", width = 256}
        : (f64[9], f32[], f32[1000], f32[1000], f32[1000], f32[1000]) -> f32[1000], f32[1000], f32[1000]
    dsx.assign %signs#0 {index = 1} : f32[1000]
    dsx.assign %bytes#0 {index = 2} : f32[1000]
  }
}
