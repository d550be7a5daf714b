// RUN: dsx-opt --dsx-data-parallel="ranks=4 shards=2" --dsx-zero --dsx-verify %s | FileCheck %s
// RUN: dsx-opt --dsx-data-parallel --dsx-zero=stage=1 %s | FileCheck %s --check-prefix=ONE
// RUN: not dsx-opt --dsx-data-parallel=ranks=3 --dsx-zero %s 2>&1 | FileCheck %s --check-prefix=UNEVEN

// CHECK-NOT:  keeps_deferred
// CHECK:      dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[32]{shard: split 0}
// CHECK:      %b = dsx.read @b : f32[32]{shard: split 0}
// CHECK-NEXT: dsx.all_gather %b {axis = "shard"} : {{.*}} -> token<f32[64]>
// Only the slice crosses between the groups.
// CHECK:      dsx.reduce_scatter {{.*}} -> token<f32[32]{replica: partial, shard: split 0}>
// CHECK:      dsx.all_reduce %{{.*}} {axis = "replica"} : {{.*}} -> token<f32[32]{shard: split 0}>
// CHECK:      dsx.accumulate @b %{{.*}} {scale = 0.25} : f32[32]{shard: split 0}

// ONE: dsx.keeps_deferred
// ONE: dsx.bucket @b {{.*}} resident} : f32[32]{dp: split 0}

// UNEVEN: has 64 elements, which 3 ranks cannot share evenly
dsx.parameter @w : f32[64]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[64]

dsx.func @step {
  %x = dsx.input {index = 0, name = "x"} : f32[64]
  %b = dsx.read @b : f32[64]
  %w = dsx.unpack @w %b {offset = 0} : f32[64]
  %y = dsx.mul %x, %w : f32[64]
  dsx.output %y {index = 0} : f32[64]
  %dy = dsx.cotangent {index = 0} : f32[64]
  %dx = dsx.mul %dy, %w : f32[64]
  dsx.input_grad %dx {index = 0} : f32[64]
  %dw = dsx.mul %dy, %x : f32[64]
  %p = dsx.pack @b %dw {members = [@w]} : f32[64]
  dsx.accumulate @b %p {scale = 1.0} : f32[64]
}
