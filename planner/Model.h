// The model that is planned for, ready to be compiled many times.

#pragma once

#include "dialect/Ops.h"
#include "runtime/program/Options.pb.h"
#include "runtime/program/Program.pb.h"

#include "mlir/IR/Diagnostics.h"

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

/// Makes a model of many equal layers small, so that it compiles in a moment.
/// Keeps the first and the last call of each block, a typical one between them,
/// and the parameters that those use. The module is then good for costs, and
/// for nothing else.
Copies sampleLayers(mlir::ModuleOp module);

/// While one lives, its context's errors are thrown as dsx::Error by the member
/// that caused them.
class Model {
public:
  enum class Extent : uint8_t { Whole, Sampled };

  /// See Request for the last two. This dumps the phases that configurations
  /// share.
  Model(mlir::ModuleOp module, const proto::Options &options, bool lossOnly,
        const std::string &dumpDir);

  /// An outline. Several threads may call this at once.
  proto::Program compile(Extent extent, const proto::Options &options,
                         const std::string &dumpDir = "") const;

  /// What a block hands to the next, on one device.
  int64_t countHandedBytes(llvm::ArrayRef<int64_t> symbols) const;

  Copies copies;
  int64_t symbols = 0;
  /// The symbol that counts the rows of a batch, or else their fixed number.
  std::optional<int64_t> rowSymbol;
  int64_t fixedRows = 1;
  int64_t parameters = 0;
  int64_t ops = 0;
  int64_t matmuls = 0;
  int64_t experts = 1;
  bool attends = false;

private:
  void readInputs(FuncOp step, llvm::ArrayRef<int64_t> hints);
  void survey();

  mlir::ScopedDiagnosticHandler handler;
  mlir::OwningOpRef<mlir::ModuleOp> whole, sampled;
  llvm::SmallVector<TensorType> handed;
};

} // namespace dsx
