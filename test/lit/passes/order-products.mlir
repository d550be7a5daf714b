// RUN: dsx-opt --dsx-data-parallel --dsx-zero --dsx-order-products %s | FileCheck %s

dsx.parameter @head : f32[64, 4]
dsx.parameter @square : f32[4, 4]
dsx.bucket @a {members = [@head], offsets = array<i64: 0>} : f32[256]
dsx.bucket @b {members = [@square], offsets = array<i64: 0>} : f32[16]

// Only the product that narrows moves, and takes its gather along.
// CHECK:     dsx.all_gather %a
// CHECK:     dsx.matmul {{.*}} -> f32[s0, 4]
// CHECK:     dsx.matmul {{.*}} -> f32[64, 4]
// CHECK:     dsx.matmul {{.*}} -> f32[4, 4]
// CHECK:     dsx.all_gather %b
dsx.func @backward {
  %x = dsx.input {index = 0} : f32[s0, 4]
  %dy = dsx.cotangent {index = 0} : f32[s0, 64]
  %dyt = dsx.transpose %dy {permutation = array<i64: 1, 0>} : (f32[s0, 64]) -> f32[64, s0]
  %dhead = dsx.matmul %dyt, %x : (f32[64, s0], f32[s0, 4]) -> f32[64, 4]
  %a = dsx.read @a : f32[256]
  %head = dsx.unpack @head %a {offset = 0} : (f32[256]) -> f32[64, 4]
  %dx = dsx.matmul %dy, %head : (f32[s0, 64], f32[64, 4]) -> f32[s0, 4]
  %dxt = dsx.transpose %dx {permutation = array<i64: 1, 0>} : (f32[s0, 4]) -> f32[4, s0]
  %dsquare = dsx.matmul %dxt, %x : (f32[4, s0], f32[s0, 4]) -> f32[4, 4]
  %b = dsx.read @b : f32[16]
  %square = dsx.unpack @square %b {offset = 0} : (f32[16]) -> f32[4, 4]
  %dz = dsx.matmul %dx, %square : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
}
