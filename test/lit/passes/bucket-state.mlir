// RUN: dsx-opt --dsx-bucket-state="bucket-bytes=8192 shards=3" %s | FileCheck %s

// In the order of use. Only the smallest tensor fits in the 1% left whole.
// CHECK:      dsx.bucket @bucket0 {members = [@first, @second], offsets = array<i64: 0, 1008>} : f32[2016]
// CHECK-NEXT: dsx.bucket @bucket1 {members = [@third], offsets = array<i64: 0>} : f32[1008]
// CHECK-NEXT: dsx.bucket @bucket2 {members = [@small], offsets = array<i64: 0>, whole} : f32[32]
// CHECK-NEXT: dsx.bucket @bucket3 {members = [@cold], offsets = array<i64: 0>} : f32[48]
dsx.parameter @third : f32[1000]
dsx.parameter @second : f32[1000]
dsx.parameter @first : f32[1000]
dsx.parameter @small : f32[20]
dsx.parameter @cold {frozen} : f32[30]
dsx.parameter @z {frozen} : i64[1000]

// CHECK:      %bucket0 = dsx.read @bucket0
// CHECK-NEXT: %first = dsx.unpack @first %bucket0 {offset = 0}
// CHECK-NEXT: %second = dsx.unpack @second %bucket0 {offset = 1008}
// A bucket is packed as soon as its last gradient is there.
// CHECK:      %[[A:.*]] = dsx.mul %cotangent, %first
// CHECK-NEXT: %[[B:.*]] = dsx.mul %cotangent, %second
// CHECK-NEXT: %[[P:.*]] = dsx.pack @bucket0 %[[B]], %[[A]] {members = [@first, @second]}
// CHECK-NEXT: dsx.accumulate @bucket0 %[[P]] {scale = 1.0}
// CHECK-NEXT: dsx.neg
dsx.func @step {
  %a = dsx.weight @first : f32[1000]
  %b = dsx.weight @second : f32[1000]
  %y = dsx.mul %a, %b : f32[1000]
  dsx.output %y {index = 0} : f32[1000]
  %dy = dsx.cotangent {index = 0} : f32[1000]
  %db = dsx.mul %dy, %a : f32[1000]
  %da = dsx.mul %dy, %b : f32[1000]
  %dc = dsx.neg %dy : f32[1000]
  dsx.gradient @second %db : f32[1000]
  dsx.gradient @first %da : f32[1000]
  dsx.gradient @third %dc : f32[1000]
}
