// DEFINE: %{start} = dsx-opt %s --dsx-pin-rounding --dsx-bucket-state --dsx-data-parallel
// DEFINE: %{bin} = --dsx-split-phases --dsx-bin-gradients --dsx-verify
// RUN: %{start} --dsx-zero %{bin} | FileCheck %s --check-prefix=SLICE
// RUN: %{start} %{bin} | FileCheck %s --check-prefix=WHOLE
// RUN: %{start} --dsx-split-phases | sed 's/scale = 0.5/scale = 1.0/' \
// RUN:   | not dsx-opt --dsx-verify 2>&1 | FileCheck %s --check-prefix=UNBINNED

// Under ZeRO-3 each micro-batch's terms go to the owner of their slice.
// SLICE:      dsx.func @backward
// SLICE:        dsx.all_to_all {{.*}} : (f32[2, 32]{dp: varying})
// SLICE:        dsx.carried {index = 0} : i64[32]
// SLICE-NEXT:   dsx.bin
// SLICE-NEXT:   dsx.reduce {{.*}}kind = "binned"
// SLICE:        dsx.binned_add
// SLICE:        dsx.carry
// SLICE:      dsx.func @reduce
// SLICE-NOT:    dsx.wait
// SLICE:        dsx.unbin
// SLICE:        dsx.accumulate @bucket0 %{{.*}} {scale = 1.0}
// SLICE-NEXT:   %[[EMPTY:.*]] = dsx.constant {value = 0.0}
// SLICE-NEXT:   dsx.carry %[[EMPTY]]

// Otherwise a rank adds up its own, and the sums travel once.
// WHOLE:      dsx.func @backward
// WHOLE-NOT:    dsx.wait
// WHOLE:        dsx.carried {index = 0} : i64[64]
// WHOLE:      dsx.func @reduce
// WHOLE:        dsx.all_to_all {{.*}} : (i64[2, 32]{dp: varying})
// WHOLE:        dsx.unbin
// WHOLE:        dsx.all_gather {{.*}} : (f32[32]{dp: split 0})
// WHOLE:        dsx.accumulate @bucket0

// UNBINNED: error: 'dsx.all_reduce' op adds floats in the transport's own order
dsx.parameter @w : f32[8, 8]
dsx.func @step {
  %x = dsx.input {index = 0} : f32[8, 8]
  %w = dsx.weight @w : f32[8, 8]
  %y = dsx.matmul %x, %w : f32[8, 8]
  dsx.output %y {index = 0} : f32[8, 8]
  %dy = dsx.cotangent {index = 0} : f32[8, 8]
  %dw = dsx.matmul %x, %dy : f32[8, 8]
  dsx.gradient @w %dw : f32[8, 8]
}
