// Makes a model of many equal layers small, so that it compiles in a moment.

#pragma once

#include "dialect/Ops.h"

#include <map>

namespace dsx {

/// How many of the whole model's modules each one of a sampled model stands
/// for.
struct Copies {
  /// For a module or a parameter, inside a block or not.
  double count(llvm::StringRef path) const;

  /// By the path of a block's instance.
  std::map<std::string, double, std::less<>> blocks;
};

/// Keeps the first and the last call of each block, a typical one between them,
/// and the parameters that those use. The module is then good for costs, and
/// for nothing else.
Copies sampleLayers(mlir::ModuleOp module);

} // namespace dsx
