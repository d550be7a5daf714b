// The command-line flags that fill the options of a compile.

#pragma once

#include "runtime/program/Options.pb.h"

namespace dsx {

/// Makes a flag of each option that has help.
void registerOptionFlags();

/// Just what the parsed flags say. Throws dsx::Error.
proto::Options readOptionFlags();

/// Gives `dp` its default, and throws dsx::Error if the options are wrong.
void completeOptions(proto::Options &options);

/// Empty if the IR is not to be dumped.
std::string getDumpDir();

/// Whether any of those flags was given.
bool hasOptionFlags();

} // namespace dsx
