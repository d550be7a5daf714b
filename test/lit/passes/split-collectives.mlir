// RUN: dsx-opt --dsx-data-parallel=ranks=8 --dsx-zero --dsx-split-collectives=host-ranks=4 --dsx-verify %s | FileCheck %s
// RUN: dsx-opt --dsx-data-parallel=ranks=8 --dsx-zero --dsx-split-collectives="host-ranks=4 host-copy" %s | FileCheck %s --check-prefix=COPY
// RUN: dsx-opt --dsx-data-parallel=ranks=8 --dsx-choose-codecs=fp8 --dsx-split-collectives --dsx-verify %s | FileCheck %s --check-prefix=CODEC --implicit-check-not=all_reduce
// RUN: dsx-opt --dsx-data-parallel=ranks=8 --dsx-zero --dsx-choose-codecs=fp8 --dsx-split-collectives=host-ranks=4 --dsx-expand-codecs %s | dsx-opt --verify-only

dsx.parameter @w : f32[128]
dsx.bucket @b {members = [@w], offsets = array<i64: 0>} : f32[128]

// Only a quarter of the bucket is on its way between the two hosts.
// CHECK-LABEL: @forward
// CHECK:       dsx.all_gather {{.*}}axis = "dp/4"{{.*}} -> token<f32[32]
// CHECK:       dsx.all_gather {{.*}}axis = "dp%4"{{.*}} -> token<f32[128]
// CHECK-LABEL: @backward
// CHECK:       dsx.all_gather {{.*}}axis = "dp/4"
// CHECK:       dsx.reduce_scatter {{.*}}axis = "dp%4"{{.*}} -> token<f32[32]
// CHECK:       dsx.reduce_scatter {{.*}}axis = "dp/4"{{.*}} -> token<f32[16]

// COPY:       dsx.save %{{.*}} : f32[32]
// COPY-LABEL: @backward
// COPY-NOT:   all_gather
// COPY:       %[[SHARE:.*]] = dsx.saved
// COPY-NEXT:  dsx.all_gather %[[SHARE]] {axis = "dp%4"

// CODEC: dsx.reduce_scatter {{.*}}codec = "e5m2"{{.*}} -> token<f32[16]
// CODEC: dsx.all_gather {{.*}}codec = "e5m2"{{.*}} -> token<f32[128]
dsx.func @forward {
  %b = dsx.read @b : f32[128]
  %x = dsx.input {index = 0, name = "x"} : f32[128]
  %y = dsx.mul %x, %b : f32[128]
  dsx.output %y {index = 0} : f32[128]
}

dsx.func @backward {
  %dy = dsx.cotangent {index = 0} : f32[128]
  %b = dsx.read @b : f32[128]
  %g = dsx.mul %dy, %b : f32[128]
  %p = dsx.pack @b %g {members = [@w]} : f32[128]
  dsx.accumulate @b %p {scale = 1.0} : f32[128]
}
