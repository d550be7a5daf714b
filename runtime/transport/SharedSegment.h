// Memory that the ranks of one host share. It has no name in any file system,
// so nothing stays behind however they end.

#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace dsx {

/// Owns a file descriptor.
class Descriptor {
public:
  explicit Descriptor(int number = -1) : number(number) {}
  Descriptor(const Descriptor &) = delete;
  Descriptor &operator=(const Descriptor &) = delete;
  ~Descriptor();

  int get() const { return number; }

private:
  int number;
};

class SharedSegment {
public:
  /// Makes `bytes` of zeros. Both of these throw dsx::Error.
  static std::unique_ptr<SharedSegment> create(size_t bytes);
  /// Maps a segment whose creator is alive and on this host.
  static std::unique_ptr<SharedSegment> open(const std::string &address,
                                             size_t bytes);

  SharedSegment(const SharedSegment &) = delete;
  SharedSegment &operator=(const SharedSegment &) = delete;
  ~SharedSegment();

  std::byte *getData() const { return data; }
  /// What other processes pass to `open`.
  const std::string &getAddress() const { return address; }

private:
  SharedSegment(int descriptor, std::string address)
      : file(descriptor), address(std::move(address)) {}
  void map(size_t size);

  Descriptor file;
  std::string address;
  std::byte *data = nullptr;
  size_t bytes = 0;
};

} // namespace dsx
