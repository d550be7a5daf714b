// Tensors that lie on a disk.

#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <string>

namespace dsx {

/// A file without a name, so that nothing is left of it however the process
/// ends. Its tensors are mapped, and so work as any other, but programs go
/// through `copy`, which leaves none of their pages resident. Members throw
/// dsx::Error.
class OffloadFile : public std::enable_shared_from_this<OffloadFile> {
public:
  explicit OffloadFile(std::string folder);
  OffloadFile(const OffloadFile &) = delete;
  OffloadFile &operator=(const OffloadFile &) = delete;
  ~OffloadFile();

  /// That many zero bytes. Their room on the disk is taken now, so that no
  /// later write finds it full, and is given back when they are freed.
  at::Tensor allocate(int64_t bytes);

  /// As memcpy, where one side may lie in any of the process's files.
  static void copy(std::byte *to, const std::byte *from, int64_t bytes);
  /// Drops the resident pages of all such tensors. They keep their values.
  static void releasePages();

private:
  struct Extent;

  std::string folder;
  int descriptor = -1;
  std::atomic<int64_t> end = 0;
};

} // namespace dsx
