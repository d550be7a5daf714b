// RUN: dsx-opt --dsx-bucket-state="bucket-bytes=65536 shards=2" %s | FileCheck %s

// No bucket spans units. The 1% left whole has room for one of the two biases,
// and takes neither, so that the units stay alike.
// CHECK:      dsx.bucket @bucket0 {members = [@a.weight, @a.bias], offsets = array<i64: 0, 1008>} : f32[1024]
// CHECK-NEXT: dsx.bucket @bucket1 {members = [@b.weight, @b.bias], offsets = array<i64: 0, 1008>} : f32[1024]
// CHECK-NOT:  dsx.bucket
dsx.parameter @a.weight {unit = 0} : f32[1000]
dsx.parameter @a.bias {unit = 0} : f32[10]
dsx.parameter @b.weight {unit = 1} : f32[1000]
dsx.parameter @b.bias {unit = 1} : f32[10]

dsx.func @step {
}
