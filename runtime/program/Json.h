// Messages as JSON, which is how Python sees them: it needs no Protobuf
// package.

#pragma once

#include "runtime/program/Options.pb.h"
#include "runtime/program/Program.pb.h"

#include <string>

namespace dsx {

/// Reads options without checking their values. Throws dsx::Error.
proto::Options parseOptionsJson(const std::string &json);

/// The fields that are set.
std::string printOptionsJson(const google::protobuf::Message &options);

/// What a caller needs of `program`: its interface and, for each function, all
/// but the buffers, views and instructions.
std::string describeProgram(const proto::Program &program);

} // namespace dsx
