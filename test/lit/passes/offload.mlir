// RUN: dsx-opt --dsx-offload=optimizer=true %s | FileCheck %s --check-prefix=STATE
// RUN: dsx-opt --dsx-offload="parameters=true activations=true" %s | FileCheck %s --check-prefix=REST

// STATE:     dsx.bucket @new {gradients_offloaded,
// STATE-NOT: offloaded

// REST:     dsx.bucket @new {{.*}} weights_offloaded}
// REST-NOT: weights_offloaded
// REST:     dsx.save %{{.*}} {index = 0, offloaded}
dsx.parameter @a : f32[16]
dsx.parameter @b : f32[16]
dsx.parameter @c : f32[16]
dsx.bucket @new {members = [@a], offsets = array<i64: 0>} : f32[16]
dsx.bucket @small {members = [@b], offsets = array<i64: 0>, whole} : f32[16]
dsx.bucket @old {members = [@c], offsets = array<i64: 0>, fixed} : f32[16]

dsx.func @forward {
  %x = dsx.input {index = 0} : f32[4]
  dsx.save %x {index = 0} : f32[4]
}
