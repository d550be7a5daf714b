// Reads and writes program.dsx: a header with the format version, the length
// and a checksum, then a Program message.

#pragma once

#include "runtime/program/Program.pb.h"

#include <string>
#include <string_view>

namespace dsx {

/// The most that a file's message may have, and how deep its parts may nest.
inline constexpr size_t kMostProgramBytes = size_t{1} << 28;
inline constexpr int kMostProgramNesting = 100;

/// The bytes of a program file. Throws dsx::Error if they would be too many.
std::string encodeProgram(const proto::Program &program);

/// Parses and validates a program file. Throws dsx::Error if it is not one, is
/// cut short, damaged or too large, or was written by another version.
proto::Program decodeProgram(std::string_view bytes);

} // namespace dsx
