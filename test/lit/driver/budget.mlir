// DEFINE: %{plan} = dsx-opt %S/../../../examples/model.mlir --zero3 --batch-sizes 4096
// RUN: %{plan} --memory-budget 1GiB | FileCheck %s --check-prefix=AMPLE
// RUN: not %{plan} --memory-budget 1MiB 2>&1 | FileCheck %s --check-prefix=SMALL
// RUN: dsx-opt %S/../../../examples/model.mlir --zero3 --batch-sizes 1 --memory-budget 1GiB \
// RUN:   --offload optimizer --offload-dir disk | FileCheck %s --check-prefix=DISK
// RUN: not %{plan} --offload optimizer --offload-dir disk --target cuda:sm_90 2>&1 \
// RUN:   | FileCheck %s --check-prefix=GPU

// AMPLE:     dsx.memory_plan = array<i64: 0, 0, 0>
// AMPLE:     resident
// AMPLE-NOT: dsx.all_gather

// SMALL: a rank needs at least {{.*}} of weights, gradients and optimizer state
// SMALL-SAME: or give an offload_dir

// DISK: gradients_offloaded

// GPU: not to a disk
