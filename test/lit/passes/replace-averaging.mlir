// RUN: dsx-opt --dsx-data-parallel --dsx-replace-averaging --dsx-verify %s | FileCheck %s --implicit-check-not=all_reduce
// RUN: dsx-opt --dsx-data-parallel --dsx-replace-averaging=hook --dsx-verify %s | FileCheck %s --check-prefix=HOOK --implicit-check-not=all_reduce
// RUN: not dsx-opt --dsx-data-parallel --dsx-zero --dsx-replace-averaging %s 2>&1 | FileCheck %s --check-prefix=SPLIT

// CHECK:      dsx.local_gradients
// CHECK:      %[[OWN:.*]] = dsx.pack @b
// CHECK-NEXT: dsx.accumulate @b %[[OWN]] {scale = 1.0}

// The hook is not called while gradients are deferred, and it takes the mean itself.
// HOOK:      %[[OWN:.*]] = dsx.defer @b
// HOOK-NEXT: %[[T:.*]] = dsx.call_back @b %[[OWN]]
// HOOK-NEXT: %[[MEAN:.*]] = dsx.wait %[[T]]
// HOOK-NEXT: dsx.accumulate @b %[[MEAN]] {scale = 1.0}

// SPLIT: is split over data ranks, so none has gradients of its own
dsx.parameter @w : f32[32]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[32]

dsx.func @backward {
  %dy = dsx.cotangent {index = 0} : f32[32]
  %p = dsx.pack @b %dy {members = [@w]} : f32[32]
  dsx.accumulate @b %p {scale = 1.0} : f32[32]
}
