// Reads and writes program.dsx: a header with the format version, the length
// and a checksum, then a Program message.

#pragma once

#include "runtime/program/Program.pb.h"

#include <string>
#include <string_view>

namespace dsx {

/// The bytes of a program file.
std::string encodeProgram(const proto::Program &program);

/// Parses and validates a program file. Throws dsx::Error if it is not one, is
/// cut short or damaged, or was written by another version.
proto::Program decodeProgram(std::string_view bytes);

} // namespace dsx
