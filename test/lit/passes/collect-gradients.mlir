// DEFINE: %{cut} = dsx-opt %s --dsx-cut-stages=cut-at=last --dsx-bucket-state
// DEFINE: %{collect} = --dsx-split-phases --dsx-collect-gradients --dsx-verify
// RUN: %{cut} --dsx-data-parallel --dsx-zero %{collect} | FileCheck %s
// RUN: %{cut} %{collect} | FileCheck %s --check-prefix=ALONE

// A micro-batch adds to the running sum within its product, and the last then
// reduces what no other stage shares.
// CHECK:      dsx.func @backward0
// CHECK:        %[[SUM:.*]] = dsx.accumulated @own {bucket = @[[OWN:bucket.]]}
// CHECK-NEXT:   %[[MORE:.*]] = dsx.matmul %{{.*}}, %{{.*}}, %[[SUM]]
// CHECK-NEXT:   dsx.accumulate_local @own %[[MORE]]
// CHECK-NEXT:   dsx.deferred @[[OWN]]
// CHECK:        dsx.accumulate @[[OWN]]
// CHECK:        dsx.accumulate_local @tied
// CHECK-NOT:    dsx.reduce_scatter

// The stages that share a weight add up only their slices of it.
// CHECK:      dsx.func @reduce0
// CHECK-NEXT:   dsx.deferred @[[TIED:bucket.]] : f32[64]{dp: partial, pp: partial}
// CHECK-NEXT:   dsx.reduce_scatter
// CHECK:        dsx.all_reduce %{{.*}} {among = array<i64: 0, 1>, axis = "pp"} : (f32[32]
// CHECK:        dsx.accumulate @[[TIED]] %{{.*}} {scale = 0.5}
// CHECK-NEXT:   dsx.deferred @[[OWN]] : f32[64]{dp: partial}
// CHECK-NOT:    dsx.all_reduce
// CHECK:        dsx.accumulate @[[OWN]]
// CHECK:      dsx.func @reduce1
// CHECK-NEXT:   dsx.deferred @[[TIED]]
// CHECK-NOT:    dsx.deferred

// With one data rank, only the shared weight is reduced.
// ALONE:      dsx.func @reduce0
// ALONE-NEXT:   dsx.deferred @bucket0 : f32[64]{pp: partial}
// ALONE-NOT:    dsx.deferred @bucket1
dsx.parameter @tied : f32[8, 8]
dsx.parameter @own : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %t = dsx.weight @tied : f32[8, 8]
  %w = dsx.weight @own : f32[8, 8]
  %g = dsx.matmul %x, %t : f32[8, 8]
  %h = dsx.matmul %g, %w : f32[8, 8]
  %y = dsx.matmul %h, %t : f32[8, 8] loc("last"("m.py":3:0))
  dsx.output %y {index = 0} : f32[8, 8]
  %dy = dsx.cotangent {index = 0} : f32[8, 8]
  %late = dsx.matmul %h, %dy : f32[8, 8]
  %dh = dsx.matmul %dy, %t : f32[8, 8]
  %dw = dsx.matmul %g, %dh : f32[8, 8]
  %dg = dsx.matmul %dh, %w : f32[8, 8]
  %early = dsx.matmul %x, %dg : f32[8, 8]
  %dt = dsx.add %late, %early : f32[8, 8]
  dsx.gradient @tied %dt : f32[8, 8]
  dsx.gradient @own %dw : f32[8, 8]
}
