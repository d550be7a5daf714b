// RUN: dsx-opt --target cuda:sm_90 --emit=ptx %s -o %t.ptx
// RUN: FileCheck %s < %t.ptx
// RUN: dsx-opt --target cuda:sm_90 --emit=report %s | FileCheck %s --check-prefix=LAUNCHES

// CHECK:     .target sm_90
// CHECK-DAG: .maxntid 256
// CHECK-DAG: ld.global.v4.b32
// CHECK-DAG: st.global.v4.b32
// CHECK-DAG: shfl.sync.bfly.b32
// CHECK-DAG: bar.sync

module attributes {dsx.format = 1} {
  dsx.func @step {
    // A thread for each 8 elements.
    // LAUNCHES:      forward, compute stream:
    // LAUNCHES-NEXT: kernel_{{.*}}<<<min(65536, s0), 256>>>
    %a = dsx.input {index = 0} : bf16[s0, 2048]
    %b = dsx.neg %a : bf16[s0, 2048]
    dsx.output %b {index = 0} : bf16[s0, 2048]

    // A warp for each short row.
    // LAUNCHES-NEXT: kernel_{{.*}}<<<8, 256>>>
    %c = dsx.input {index = 1} : f32[64, 512]
    %d = dsx.reduce %c {dims = array<i64: 1>, kind = "sum"} : (f32[64, 512]) -> f32[64, 1]
    dsx.output %d {index = 1} : f32[64, 1]

    // One long sum is cut into parts.
    // LAUNCHES-NEXT: kernel_{{.*}}<<<128, 256>>>
    // LAUNCHES-NEXT: kernel_{{.*}}<<<1, 256>>>
    %e = dsx.input {index = 2} : f32[1048576]
    %f = dsx.reduce %e {dims = array<i64: 0>, kind = "sum"} : (f32[1048576]) -> f32[1]
    dsx.output %f {index = 2} : f32[1]
  }
}
