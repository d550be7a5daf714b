// RUN: dsx-opt --emit=listing %s | FileCheck %s

// Each input comes in under the kernel before its own, and goes back under the
// kernel after.
// CHECK:      #0 move input0 -> [[A:t[0-9]+]]
// CHECK-NEXT: #1 move input1 -> [[B:t[0-9]+]]
// CHECK-NEXT: wait #0
// CHECK-NEXT: kernel_{{.*}} [[A]] -> [[A]]
// CHECK-NEXT: #4 move [[A]] -> input0
// CHECK-NEXT: wait #1
// CHECK-NEXT: kernel_{{.*}} [[B]] -> [[B]]
// CHECK-NEXT: #7 move [[B]] -> input1
// CHECK-NEXT: wait #4
// CHECK-NEXT: wait #7
module attributes {dsx.format = 1} {
  dsx.func @update {
    %a = dsx.input {index = 0, shared, offloaded} : f32[s0]
    %b = dsx.input {index = 1, shared, offloaded} : f32[s1]
    %c = dsx.neg %a : f32[s0]
    dsx.assign %c {index = 0} : f32[s0]
    %d = dsx.neg %b : f32[s1]
    dsx.assign %d {index = 1} : f32[s1]
  }
}
