// RUN: dsx-opt --dsx-distribute-concats --dsx-simplify %s | FileCheck %s

// The halves of x * c change places, and the result is added to y.
// CHECK-LABEL: @rotation
// CHECK:      %[[X:.*]] = dsx.slice %x {dim = 1, start = #dsx.size<8>}
// CHECK:      %[[M:.*]] = dsx.mul %[[X]], %c : (f32[s0, 8], f32[s0, 1])
// CHECK:      %[[N:.*]] = dsx.neg %[[M]]
// CHECK:      %[[Y:.*]] = dsx.slice %y {dim = 1, start = #dsx.size<0>}
// CHECK:      %[[FIRST:.*]] = dsx.add %[[N]], %[[Y]]
// CHECK:      %[[SECOND:.*]] = dsx.add
// CHECK-NEXT: %[[ALL:.*]] = dsx.concat %[[FIRST]], %[[SECOND]]
// CHECK-NEXT: dsx.output %[[ALL]]
dsx.func @rotation {
  %x = dsx.input {index = 0, name = "x"} : f32[s0, 16]
  %y = dsx.input {index = 1, name = "y"} : f32[s0, 16]
  %c = dsx.input {index = 2, name = "c"} : f32[s0, 1]
  %m = dsx.mul %x, %c : (f32[s0, 16], f32[s0, 1]) -> f32[s0, 16]
  %low = dsx.slice %m {dim = 1, start = #dsx.size<0>} : (f32[s0, 16]) -> f32[s0, 8]
  %high = dsx.slice %m {dim = 1, start = #dsx.size<8>} : (f32[s0, 16]) -> f32[s0, 8]
  %n = dsx.neg %high : f32[s0, 8]
  %turned = dsx.concat %n, %low {dim = 1} : (f32[s0, 8], f32[s0, 8]) -> f32[s0, 16]
  %sum = dsx.add %turned, %y : f32[s0, 16]
  dsx.output %sum {index = 0} : f32[s0, 16]
}

// A piece of one element stays, as do ops that share a kernel with a reduction.
// CHECK-LABEL: @left_alone
// CHECK:      dsx.concat
// CHECK-NEXT: dsx.neg {{.*}} : f32[s0, 9]
// CHECK:      dsx.concat
// CHECK-NEXT: dsx.neg {{.*}} : f32[s0, 16]
dsx.func @left_alone {
  %x = dsx.input {index = 0} : f32[s0, 8]
  %c = dsx.input {index = 1} : f32[s0, 1]
  %padded = dsx.concat %x, %c {dim = 1} : (f32[s0, 8], f32[s0, 1]) -> f32[s0, 9]
  %a = dsx.neg %padded : f32[s0, 9]
  dsx.output %a {index = 0} : f32[s0, 9]
  %twice = dsx.concat %x, %x {dim = 1} : (f32[s0, 8], f32[s0, 8]) -> f32[s0, 16]
  %b = dsx.neg %twice : f32[s0, 16]
  %r = dsx.reduce %b {kind = "sum", dims = array<i64: 1>} : (f32[s0, 16]) -> f32[s0, 1]
  dsx.output %r {index = 1} : f32[s0, 1]
}
