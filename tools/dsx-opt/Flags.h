// The command-line flags that fill the options of a compile.

#pragma once

#include "passes/Pipeline.h"

#include "llvm/Support/Error.h"

namespace dsx {

/// The checked options that the parsed flags ask for.
llvm::Expected<PipelineOptions> readOptionFlags();

/// Whether any of those flags was given.
bool hasOptionFlags();

} // namespace dsx
