// Borrows libtorch's pool of threads.

#include "runtime/libtorch/Parallel.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

namespace dsx {

void runInParallel(int64_t work, int64_t grain,
                   const std::function<void(int64_t, int64_t)> &body) {
  int64_t tasks = std::min<int64_t>(at::get_num_threads(), work / grain);
  if (tasks <= 1)
    return body(0, work);
  // at::parallel_for is inline OpenMP, which here would be serial or start a
  // second pool of threads. An iterator calls the copy inside libtorch; the
  // address of each byte that it visits numbers a task.
  at::Tensor slots = at::empty({tasks}, at::kByte);
  const auto *first = static_cast<const char *>(slots.const_data_ptr());
  int64_t share = (work + tasks - 1) / tasks;
  auto loop = [&](char **data, const int64_t *, int64_t count, int64_t) {
    int64_t task = data[0] - first;
    if (task * share < work)
      body(task * share, std::min(work, (task + count) * share));
  };
  at::TensorIterator iterator =
      at::TensorIteratorConfig().add_const_input(slots).build();
  iterator.for_each(at::TensorIterator::loop2d_t(loop), /*grain_size=*/1);
}

} // namespace dsx
