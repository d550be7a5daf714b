// The model that is planned for, ready to be compiled many times.

#pragma once

#include "planner/LayerSampling.h"
#include "runtime/program/Options.pb.h"
#include "runtime/program/Program.pb.h"

#include "mlir/IR/Diagnostics.h"

namespace dsx {

/// While one lives, its context's errors are thrown as dsx::Error by the member
/// that caused them.
class Model {
public:
  enum class Extent : uint8_t { Whole, Sampled };

  /// See Request for the last two. This dumps the phases that layouts share.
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
