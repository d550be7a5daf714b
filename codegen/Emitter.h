// What the writers of one function share: where each value lies, and the steps
// that most instructions are made of.

#pragma once

#include "codegen/Assembler.h"
#include "codegen/FunctionWriter.h"

namespace dsx {

struct Emitter {
  Emitter(FuncOp source, ProgramParts &parts, proto::Function &function)
      : parts(parts), function(function),
        placement(source, parts.symbols, parts.bucketNumbers, parts.onHost),
        out(function) {}

  Strided viewOf(mlir::Value value) const { return views.at(value); }
  llvm::SmallVector<Strided> viewsOf(mlir::ValueRange values) const;
  /// Notes that `value` is written to its destination, and returns that.
  Strided place(mlir::Value value) {
    return views[value] = placement.getDestination(value);
  }
  /// The operand as a library must get it to round alike under any layout.
  Strided pin(mlir::OpOperand &operand);
  /// An instruction from the op's operands to its results.
  proto::Instruction &compute(mlir::Operation *op);

  /// Under the condition `addWhen`, these add instead.
  void copy(const Strided &from, const Strided &to,
            std::optional<int32_t> addWhen = std::nullopt);
  void clear(const Strided &view,
             std::optional<int32_t> addWhen = std::nullopt);
  Strided copyOf(const Strided &view);
  /// `value` in row-major order, copied if it must be.
  Strided dense(mlir::Value value);

  proto::Collective &start(mlir::Operation *collective,
                           proto::Collective::Kind kind,
                           llvm::ArrayRef<Strided> inputs,
                           llvm::ArrayRef<Strided> outputs);
  void wait(WaitOp op);

  ProgramParts &parts;
  proto::Function &function;
  Placement placement;
  Assembler out;
  llvm::DenseMap<mlir::Value, Strided> views;
  /// The instruction that each token comes from.
  llvm::DenseMap<mlir::Value, int32_t> started;
};

/// Returns whether `op` starts or awaits a collective that moves pieces of a
/// step's tensors, and so is written.
bool writeActivationCollective(Emitter &emitter, mlir::Operation *op);

} // namespace dsx
