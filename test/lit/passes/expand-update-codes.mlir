// RUN: dsx-opt --dsx-expand-update --dsx-simplify --dsx-fuse %s | FileCheck %s

// One kernel decodes, updates and encodes, so no moment is ever stored in f32.
// CHECK-NOT: _state
// CHECK:     dsx.fusion ({{.*}}%weight{{.*}}) -> {{.*}}i8[s0, 256]{{.*}} where
// CHECK:     dsx.exp
// CHECK:     dsx.sqrt
// CHECK:     dsx.reduce {{.*}}kind = "max"
// CHECK:     dsx.yield
// CHECK-NOT: dsx.fusion
dsx.func @update {
  %settings = dsx.input {index = 0, shared} : f64[6]
  %step = dsx.input {index = 1, shared} : f64[1]
  %weight = dsx.input {index = 2, shared, name = "weight"} : f32[s0, 256]
  %grad = dsx.input {index = 3, shared} : f32[s0, 256]
  %m = dsx.input {index = 4, shared} : i8[s0, 256]
  %em = dsx.input {index = 5, shared} : f32[s0, 1]
  %v = dsx.input {index = 6, shared} : ui8[s0, 256]
  %ev = dsx.input {index = 7, shared} : f32[s0, 1]
  %scale = dsx.constant {value = 1.0} : f32[]
  %0 = dsx.decode_state %m, %em : (i8[s0, 256], f32[s0, 1]) -> f32[s0, 256]
  %1 = dsx.decode_state %v, %ev : (ui8[s0, 256], f32[s0, 1]) -> f32[s0, 256]
  %2, %3, %4 = dsx.adam %settings, %scale, %weight, %grad, %0, %1
      : (f64[6], f32[], f32[s0, 256], f32[s0, 256], f32[s0, 256], f32[s0, 256])
      -> f32[s0, 256], f32[s0, 256], f32[s0, 256]
  %5, %6 = dsx.encode_state %3, %step : (f32[s0, 256], f64[1]) -> i8[s0, 256], f32[s0, 1]
  %7, %8 = dsx.encode_state %4, %step : (f32[s0, 256], f64[1]) -> ui8[s0, 256], f32[s0, 1]
  dsx.assign %2 {index = 2} : f32[s0, 256]
  dsx.assign %5 {index = 4} : i8[s0, 256]
  dsx.assign %6 {index = 5} : f32[s0, 1]
  dsx.assign %7 {index = 6} : ui8[s0, 256]
  dsx.assign %8 {index = 7} : f32[s0, 1]
}
