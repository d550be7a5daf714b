// RUN: not dsx-opt %s 2>&1 | FileCheck %s --check-prefix=PLAIN
// PLAIN: error: this is not a dsx model

// RUN: not dsx-opt %t.missing 2>&1 | FileCheck %s --check-prefix=MISSING
// MISSING: dsx-opt: error: cannot open input file

// RUN: head -c 700 %examples/model.mlir | not dsx-opt --zero3 2>&1 | FileCheck %s --check-prefix=CUT
// CUT: <stdin>:{{[0-9]+}}:{{[0-9]+}}: error:

// RUN: printf 'ML\357R\015' | not dsx-opt 2>&1 | FileCheck %s --check-prefix=BYTECODE
// RUN: printf 'ML\357R\015' | not dsx-opt --emit=plan --cluster=h100 2>&1 | FileCheck %s --check-prefix=BYTECODE
// BYTECODE: error: <stdin> is MLIR bytecode, which dsx does not read

// RUN: not dsx-opt --emit-bytecode %examples/model.mlir 2>&1 | FileCheck %s --check-prefix=WRITES
// WRITES: error: dsx does not read MLIR bytecode, and so writes none

// RUN: not dsx-opt --zero4 %s 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: Unknown command line argument '--zero4'

// RUN: not dsx-opt --zero1 --zero3 %s 2>&1 | FileCheck %s --check-prefix=TWO
// TWO: give one of --zero1, --zero2 and --zero3

// RUN: not dsx-opt --zero3 --dp=4 --shard-size=3 %s 2>&1 | FileCheck %s --check-prefix=MESH
// MESH: dsx-opt: error: shard_size

// RUN: not dsx-opt --pp=2 --microbatches=0 %s 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: error: a pipelined step has 1 to {{[0-9]+}} micro-batches, not 0

// RUN: not dsx-opt --microbatches=4 %s 2>&1 | FileCheck %s --check-prefix=ALONE
// ALONE: error: microbatches has no effect without a pipeline

// RUN: not dsx-opt --target cuda:sm_52 %s 2>&1 | FileCheck %s --check-prefix=CHIP
// CHIP: error: target="cuda:sm_52" is unknown; use cpu, cuda:sm_80

// RUN: not dsx-opt --emit=ptx %s 2>&1 | FileCheck %s --check-prefix=PTX
// PTX: error: --emit=ptx needs a GPU to compile for

// RUN: not dsx-opt --target cuda:sm_90 --emit=ptx --libdevice=%s %examples/model.mlir 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LIBDEVICE
// LIBDEVICE: error: '{{.*}}errors.mlir': {{.*}}bitcode

// A compile that fails leaves an earlier output alone.
// RUN: echo earlier > %t && not dsx-opt %s -o %t && FileCheck %s --check-prefix=KEPT < %t
// KEPT: earlier

module {}
