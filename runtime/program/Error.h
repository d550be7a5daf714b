// The one exception that the runtime throws. Python sees it as dsx.Error.

#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace dsx {

class Error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

/// The parts, printed one after the other.
template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// Throws an Error whose message is the parts.
template <typename... Parts>
[[noreturn]] void fail(const Parts &...parts) {
  throw Error(concat(parts...));
}

} // namespace dsx
