// Fills in a function's tables of instructions, views, buffers and bindings.

#pragma once

#include "codegen/Placement.h"
#include "codegen/Tables.h"

namespace dsx {

/// The views that instructions name by index, each with whether its one
/// instruction writes it.
using Operands = std::vector<std::pair<Strided, bool>>;

/// Gives each offloaded storage room in the arena while it is in use, and adds
/// the moves that fill that room ahead of time and write it back behind.
void stageOffloaded(proto::Function &function, Operands &operands,
                    std::deque<Storage> &storages);

class Assembler {
public:
  /// By the index of the activation buffer.
  using ActivationBytes = std::map<int64_t, Size>;

  explicit Assembler(proto::Function &function) : function(function) {}

  /// Sets the source and the condition of the instructions that follow.
  void setOrigin(mlir::Location location, std::optional<int32_t> when);

  /// Adds an instruction, whose action the caller sets.
  proto::Instruction &add(llvm::ArrayRef<Strided> inputs,
                          llvm::ArrayRef<Strided> outputs);

  /// Makes the function bind `view`, even if no instruction uses it.
  void declare(const Strided &view) { views.emplace_back(view, false); }

  /// The index of a condition.
  int32_t getCondition(proto::Condition::Kind kind, int32_t bucket = 0);

  /// Writes the views and the storages that they use. This comes last because a
  /// storage may move to the activation buffer after instructions have used it.
  void finish(std::deque<Storage> &storages,
              const ActivationBytes &activationBufferBytes, SizeTable &sizes);

private:
  int32_t addBuffer(const Storage &storage,
                    const ActivationBytes &activationBufferBytes,
                    SizeTable &sizes);

  proto::Function &function;
  std::string source, module;
  std::optional<int32_t> when;
  Operands views;
  std::map<std::pair<int, int32_t>, int32_t> conditions;
  /// The buffer of each binding, by role and index.
  std::map<std::pair<int, int64_t>, int32_t> bound;
};

} // namespace dsx
