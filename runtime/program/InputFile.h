// Reads a file whole, but never more of it than its kind may have.

#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace dsx {

struct FileLimit {
  size_t bytes;
  /// What to do about a larger file.
  std::string_view remedy;
};

/// The bytes of a file, or for "-" those of the standard input. Throws
/// dsx::Error if it cannot be read or has more than the limit.
std::string readInputFile(const std::string &path, const FileLimit &limit);

} // namespace dsx
