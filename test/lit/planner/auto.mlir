// RUN: rm -rf %t && split-file %s %t

// With a fast link each rank takes half of the batch.
// RUN: dsx-opt --auto --cluster %t/fast.yaml --global-batch 4096 %examples/model.mlir \
// RUN:   | FileCheck %s --check-prefix=FAST
// FAST: dsx.mesh = #dsx.mesh<dp = 2>

// With a slow one and few rows, activations are less to send than gradients.
// RUN: dsx-opt --auto --cluster %t/slow.yaml --global-batch 64 %examples/model.mlir \
// RUN:   | FileCheck %s --check-prefix=SLOW
// SLOW: dsx.mesh = #dsx.mesh<{{pp|tp}} = 2>

// What is given stays.
// RUN: dsx-opt --auto --cluster %t/slow.yaml --global-batch 64 --zero3 --pp 1 --tp 1 \
// RUN:   %examples/model.mlir | FileCheck %s --check-prefix=KEPT
// KEPT: dsx.mesh = #dsx.mesh<dp = 2>{{.*}}zero = "3"

// RUN: dsx-opt --emit=plan --cluster %t/fast.yaml --global-batch 64 --zero3 \
// RUN:   --micro-batch-rows 8 %examples/model.mlir | FileCheck %s --check-prefix=JUDGED
// JUDGED:      "layouts":[{"close_to_fastest":true,"data_ranks":2,"fits":true,
// JUDGED-SAME: "optimizer":212992,
// JUDGED-SAME: "micro_batch":8,"micro_batches":4,

// RUN: not dsx-opt --auto --cluster %t/fast.yaml --memory-budget 300KiB %examples/model.mlir 2>&1 \
// RUN:   | FileCheck %s --check-prefix=SHORT
// SHORT: no layout fits in 300 KiB for each of 2 ranks. Any of these should: {{[0-9]+}} ranks{{.*}}KiB for each rank

// RUN: not dsx-opt --auto %examples/model.mlir 2>&1 | FileCheck %s --check-prefix=WHERE
// WHERE: a plan needs a --cluster
// RUN: not dsx-opt --tokens 8 %examples/model.mlir 2>&1 | FileCheck %s --check-prefix=IDLE
// IDLE: --tokens has no effect without --auto or --emit=plan
// RUN: not dsx-opt --auto --cluster h100 --tp 3 %examples/model.mlir 2>&1 | FileCheck %s --check-prefix=ODD
// ODD: pp x sp x tp is 3, which does not fit the 8 ranks of the cluster
// RUN: not dsx-opt --auto --cluster h100 --tokens 8 %examples/model.mlir 2>&1 | FileCheck %s --check-prefix=ROWS
// ROWS: the model's rows have no length
// RUN: dsx-opt --zero3 %examples/model.mlir | not dsx-opt --auto --cluster h100 2>&1 | FileCheck %s --check-prefix=LATE
// LATE: a plan needs a model as dsx.export writes it

//--- fast.yaml
ranks_per_host: 2
memory: 1 GiB
fp32: 50 GFLOP/s
memory_bandwidth: 10 GB/s
host_link:
  bandwidth: 10 GB/s

//--- slow.yaml
base: fast.yaml
host_link:
  bandwidth: 10 Mbit/s
