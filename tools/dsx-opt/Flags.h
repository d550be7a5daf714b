// The command-line flags that fill the options of a compile.

#pragma once

#include "runtime/program/Options.pb.h"

#include "mlir/IR/DialectRegistry.h"
#include "llvm/Support/MemoryBuffer.h"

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

// The flags that ask for a plan: --auto, --cluster and the sizes of a step. All
// of these throw dsx::Error.

/// Whether the planner has a part in a run that may be to `--emit=plan`.
bool wantsPlanner(bool emitsPlan);

/// Unless they have some, gives options the rates of `--cluster`, or else of
/// the preset for their GPU.
void completeRates(proto::Options &options);

/// What `--show-cluster` prints, if that flag is given.
std::optional<std::string> showCluster();

/// The JSON of `--emit=plan`.
std::string writePlans(const llvm::MemoryBuffer &input,
                       mlir::DialectRegistry &registry,
                       const proto::Options &given, const std::string &dumpDir);

/// The options of the fastest configuration that keeps those `given`.
proto::Options chooseOptions(const llvm::MemoryBuffer &input,
                             mlir::DialectRegistry &registry,
                             const proto::Options &given);

} // namespace dsx
