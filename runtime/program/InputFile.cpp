// A plain file is judged by its size, and a pipe or a device as it is read.

#include "runtime/program/InputFile.h"

#include "runtime/program/Error.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <sys/stat.h>
#include <utility>

namespace dsx {

std::string readInputFile(const std::string &path, const FileLimit &limit) {
  bool piped = path == "-";
  std::string name = piped ? "<stdin>" : path;
  std::unique_ptr<FILE, int (*)(FILE *)> owned(
      piped ? nullptr : std::fopen(path.c_str(), "rb"), std::fclose);
  FILE *file = piped ? stdin : owned.get();
  if (!file)
    fail("cannot open input file '", name, "': ", std::strerror(errno));

  struct stat status{};
  if (fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) &&
      std::cmp_greater(status.st_size, limit.bytes))
    fail(name, " has ", status.st_size, " bytes, and the limit is ",
         limit.bytes, "; ", limit.remedy);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (!std::feof(file)) {
    size_t count = std::fread(block.data(), 1, block.size(), file);
    if (std::ferror(file))
      fail("cannot read input file '", name, "': ", std::strerror(errno));
    if (bytes.size() + count > limit.bytes)
      fail(name, " has more than the limit of ", limit.bytes, " bytes; ",
           limit.remedy);
    bytes.append(block.data(), count);
  }
  return bytes;
}

} // namespace dsx
