// RUN: dsx-opt --dsx-data-parallel --dsx-zero --dsx-overlap --dsx-verify %s | FileCheck %s
// RUN: dsx-opt --dsx-data-parallel --dsx-zero --dsx-overlap=depth=2 --dsx-verify %s | FileCheck %s --check-prefix=DEEP

// DEEP:      dsx.all_gather %a
// DEEP-NOT:  dsx.wait
// DEEP:      dsx.all_gather %b
// DEEP:      dsx.reduce_scatter
// DEEP-NOT:  dsx.wait
// DEEP:      dsx.reduce_scatter

dsx.parameter @v : f32[32]
dsx.parameter @w : f32[32]
dsx.bucket @a {members = [@v], offsets = array<i64: 0>} : f32[32]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[32]

// The second gather runs under the first use of the first, and the first
// reduction under the computation of the second bucket's gradients.
// CHECK:      %[[A:.*]] = dsx.all_gather %a
// CHECK:      dsx.wait %[[A]]
// CHECK:      %[[B:.*]] = dsx.all_gather %b
// CHECK-NEXT: dsx.mul
// CHECK-NEXT: dsx.wait %[[B]]
// CHECK:      %[[R:.*]] = dsx.reduce_scatter
// CHECK-NEXT: dsx.mul
// CHECK-NEXT: dsx.pack @a
// CHECK-NEXT: dsx.wait %[[R]]
// CHECK-NEXT: dsx.accumulate @b
dsx.func @backward {
  %dy = dsx.cotangent {index = 0} : f32[32]
  %a = dsx.read @a : f32[32]
  %x = dsx.mul %dy, %a : f32[32]
  %b = dsx.read @b : f32[32]
  %y = dsx.mul %x, %b : f32[32]
  %p = dsx.pack @b %y {members = [@w]} : f32[32]
  dsx.accumulate @b %p {scale = 1.0} : f32[32]
  %z = dsx.mul %y, %y : f32[32]
  %q = dsx.pack @a %z {members = [@v]} : f32[32]
  dsx.accumulate @a %q {scale = 1.0} : f32[32]
}
