// Each dump is a valid input, and leads to the same program.
// RUN: rm -rf %t && dsx-opt --zero3 %examples/model.mlir --dump-dir=%t --emit=program -o %t.dsx
// RUN: ls %t | FileCheck %s
// RUN: dsx-opt --zero3 %t/00-model.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/01-inline.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/06-bucket.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt --zero3 %t/08-zero.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/11-fuse.mlir --emit=program -o %t.again && cmp %t.dsx %t.again

// CHECK:      00-model.mlir
// CHECK-NEXT: 01-inline.mlir
// CHECK-NEXT: 02-simplify.mlir
// CHECK-NEXT: 03-precision.mlir
// CHECK-NEXT: 04-sharding.mlir
// CHECK-NEXT: 05-stages.mlir
// CHECK-NEXT: 06-bucket.mlir
// CHECK-NEXT: 07-data-parallel.mlir
// CHECK-NEXT: 08-zero.mlir
// CHECK-NEXT: 09-memory.mlir
// CHECK-NEXT: 10-overlap.mlir
// CHECK-NEXT: 11-fuse.mlir

// RUN: dsx-opt --precision=fp16 %examples/model.mlir --dump-dir=%t/fp16 --emit=program -o %t.dsx
// RUN: dsx-opt %t/fp16/02-simplify.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/fp16/09-memory.mlir --emit=program -o %t.again && cmp %t.dsx %t.again

// RUN: dsx-opt --zero3 --pp=2 --schedule=zbv --microbatches=3 --cut-at=second,third,head \
// RUN:   %examples/model.mlir --dump-dir=%t/pp --emit=program -o %t.dsx
// RUN: dsx-opt %t/pp/03-precision.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/pp/05-stages.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/pp/09-memory.mlir --emit=program -o %t.again && cmp %t.dsx %t.again
// RUN: dsx-opt %t/pp/10-overlap.mlir --emit=program -o %t.again && cmp %t.dsx %t.again

// Options that contradict what a dump has been through are refused.
// RUN: not dsx-opt --zero3 --dp=4 %t/08-zero.mlir 2>&1 | FileCheck %s --check-prefix=OTHER
// RUN: not dsx-opt --precision=bf16 %t/03-precision.mlir 2>&1 | FileCheck %s --check-prefix=OTHER
// RUN: not dsx-opt --pp=4 %t/pp/05-stages.mlir 2>&1 | FileCheck %s --check-prefix=OTHER
// OTHER: error: this dump was made with
