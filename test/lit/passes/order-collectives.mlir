// RUN: dsx-opt --dsx-data-parallel --dsx-zero --dsx-order-collectives --dsx-verify %s | FileCheck %s

dsx.parameter @v : f32[32]
dsx.parameter @w : f32[32]
dsx.bucket @a {fixed, members = [@v], offsets = array<i64: 0>, turns = array<i64: -1, 1, 2>} : f32[32]
dsx.bucket @b {fixed, members = [@w], offsets = array<i64: 0>, turns = array<i64: -1, -1, 0>} : f32[32]

// A bucket with no earlier order has its own recorded.
// CHECK: dsx.bucket @c {{.*}} turns = array<i64: 0, -1, -1>}
dsx.parameter @u : f32[32]
dsx.bucket @c {members = [@u], offsets = array<i64: 0>} : f32[32]
dsx.func @forward {
  %c = dsx.read @c : f32[32]
  dsx.output %c {index = 0} : f32[32]
}

// CHECK-LABEL: dsx.func @backward
// The reduction of @b moves up, and takes the op that it needs along.
// CHECK:      dsx.neg
// CHECK-NEXT: dsx.pack @b
// CHECK:      dsx.reduce_scatter
// CHECK:      dsx.all_gather %a
// CHECK:      dsx.pack @a
dsx.func @backward {
  %dy = dsx.cotangent {index = 0} : f32[32]
  %a = dsx.read @a : f32[32]
  %x = dsx.mul %dy, %a : f32[32]
  %p = dsx.pack @a %x {members = [@v]} : f32[32]
  dsx.accumulate @a %p {scale = 1.0} : f32[32]
  %y = dsx.neg %dy : f32[32]
  %q = dsx.pack @b %y {members = [@w]} : f32[32]
  dsx.accumulate @b %q {scale = 1.0} : f32[32]
}
