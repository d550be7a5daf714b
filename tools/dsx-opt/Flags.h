// The command-line flags that fill the options of a compile.

#pragma once

#include "passes/Pipeline.h"
#include "runtime/program/Target.h"

#include "llvm/Support/Error.h"

namespace dsx {

struct FlagOptions {
  PipelineOptions pipeline;
  Target target;
};

/// The checked options that the parsed flags ask for.
llvm::Expected<FlagOptions> readOptionFlags();

/// Whether any of those flags was given.
bool hasOptionFlags();

} // namespace dsx
