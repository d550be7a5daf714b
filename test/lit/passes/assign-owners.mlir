// RUN: dsx-opt --dsx-assign-owners=rank=0 %s | FileCheck %s
// RUN: not dsx-opt --dsx-assign-owners=rank=1 %s 2>&1 | FileCheck %s --check-prefix=OTHER

// A bucket of 96 has a matrix of 32 and one of 64. Rank 0 has the first and a quarter
// of the second. It owns the costlier one, so it trades 32 elements for 48, in bf16.
// CHECK:      %[[THERE:.*]] = dsx.all_to_all {{.*}}label = "pieces of matrices"{{.*}}bf16[32, 1]{{.*}}bf16[48, 1]
// CHECK:      dsx.wait %[[THERE]]
// CHECK:      dsx.matmul {{.*}} : bf16[8, 8]
// CHECK-NEXT: dsx.scaled_matmul
// CHECK-NEXT: dsx.scaled_matmul
// CHECK-NOT:  matmul
// CHECK:      %[[BACK:.*]] = dsx.all_to_all {{.*}}label = "updates of matrices"{{.*}}bf16[48, 1]{{.*}}bf16[32, 1]
// CHECK:      dsx.wait %[[BACK]]
// CHECK-NOT:  dsx.muon
// OTHER: 'dsx.muon' op has {{.*}} elements on rank 1
module attributes {dsx.format = 1 : i64, dsx.mesh = #dsx.mesh<dp = 2>} {
  dsx.func @update {
    %settings = dsx.input {index = 0, shared} : f64[4]
    %a = dsx.input {index = 1, shared} : f32[32]{dp: split 0}
    %b = dsx.input {index = 2, shared} : f32[16]{dp: split 0}
    %scale = dsx.constant {value = 1.0} : f32[]
    %0, %1 = dsx.muon %settings, %scale, %a, %a, %a
        {steps = 1, coefficients = array<f64: 3.0, -4.0, 2.0>, factor = 1.0,
         shape = array<i64: 4, 8>, axis = "dp", offset = 0, slice = 48}
        : (f64[4], f32[], f32[32]{dp: split 0}, f32[32]{dp: split 0}, f32[32]{dp: split 0})
        -> f32[32]{dp: split 0}, f32[32]{dp: split 0}
    %2, %3 = dsx.muon %settings, %scale, %b, %b, %b
        {steps = 1, coefficients = array<f64: 3.0, -4.0, 2.0>, factor = 1.0,
         shape = array<i64: 8, 8>, axis = "dp", offset = 32, slice = 48}
        : (f64[4], f32[], f32[16]{dp: split 0}, f32[16]{dp: split 0}, f32[16]{dp: split 0})
        -> f32[16]{dp: split 0}, f32[16]{dp: split 0}
    dsx.assign %0 {index = 1} : f32[32]{dp: split 0}
    dsx.assign %2 {index = 2} : f32[16]{dp: split 0}
  }
}
