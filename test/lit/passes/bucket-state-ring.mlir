// RUN: dsx-opt --dsx-bucket-state=shards=32 %s | FileCheck %s --check-prefix=SHORT
// RUN: dsx-opt --dsx-bucket-state=shards=64 %s | FileCheck %s --check-prefix=LONG

// A longer ring has more latency, and gets larger buckets.
// SHORT: members = [@a],
// LONG:  members = [@a, @b],
dsx.parameter @a : f32[8000000]
dsx.parameter @b : f32[8000000]
dsx.parameter @c : f32[400000000]
