// RUN: dsx-opt --dsx-bucket-state %s | FileCheck %s --check-prefix=FAST
// RUN: dsx-opt --dsx-bucket-state=link-bytes=1000000 %s | FileCheck %s --check-prefix=FAST
// RUN: dsx-opt --dsx-bucket-state="link-bytes=8192 granule=768" %s | FileCheck %s --check-prefix=SLOW

// Where latency is short beside a bucket's time, small buckets overlap better.
// FAST: members = [@a, @b]
// SLOW: members = [@a], {{.*}} : f32[500736]
dsx.parameter @a : f32[500000]
dsx.parameter @b : f32[500000]
dsx.parameter @c : f32[200000000]
