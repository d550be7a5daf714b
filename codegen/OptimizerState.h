// What the optimizer will take, for the memory account and the planner. No
// function of a model's program shows that.

#pragma once

#include "dialect/Ops.h"
#include "runtime/program/Program.pb.h"

namespace dsx {

/// Adds the estimates to an interface that has its buckets, by the options that
/// the module records.
void estimateOptimizer(mlir::ModuleOp module, mlir::SymbolTable &symbols,
                       proto::Interface &interface);

} // namespace dsx
