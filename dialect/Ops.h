// The ops of the dsx dialect and their traits.

#pragma once

#include "dialect/Types.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace dsx {

mlir::ParseResult parseCommonSyntax(mlir::OpAsmParser &parser,
                                    mlir::OperationState &state);
void printCommonSyntax(mlir::OpAsmPrinter &printer, mlir::Operation *op);

struct Arithmetic {
  /// The FLOPs are `scale` times all `factors`, whose product may pass 64 bits.
  double scale = 0;
  Shape factors = {};
  /// Those of a matmul, or attention's number of keys. Short ones are slower.
  Shape sides = {};
};

namespace trait {

enum class Elements : uint8_t { Any, Float, Integer };

mlir::LogicalResult verifyBroadcast(mlir::Operation *op);
mlir::LogicalResult verifyElements(mlir::Operation *op, Elements allowed);
mlir::LogicalResult verifyComparison(mlir::Operation *op);

/// Each element of the result depends on the same element of each operand.
template <typename Op>
struct Elementwise : mlir::OpTrait::TraitBase<Op, Elementwise> {
  static mlir::LogicalResult verifyRegionTrait(mlir::Operation *op) {
    return verifyBroadcast(op);
  }
};

/// Each element follows from its index, so the op needs no memory of its own.
template <typename Op>
struct Generator : mlir::OpTrait::TraitBase<Op, Generator> {};

/// Picks and rearranges elements of its one operand; strides can express it.
template <typename Op>
struct View : mlir::OpTrait::TraitBase<Op, View> {};

/// Needs the other ranks along its `axis`, yet is a plain value that passes may
/// merge, drop or recompute, since those ranks run the same ops.
template <typename Op>
struct Moves : mlir::OpTrait::TraitBase<Op, Moves> {};

/// Starts a collective along its `axis` and yields a token.
template <typename Op>
struct Collective : mlir::OpTrait::TraitBase<Op, Collective> {};

template <typename Op, template <typename> class Trait, Elements Allowed>
struct ElementsBase : mlir::OpTrait::TraitBase<Op, Trait> {
  static mlir::LogicalResult verifyRegionTrait(mlir::Operation *op) {
    return verifyElements(op, Allowed);
  }
};

template <typename Op>
struct SameElements : ElementsBase<Op, SameElements, Elements::Any> {};

template <typename Op>
struct FloatElements : ElementsBase<Op, FloatElements, Elements::Float> {};

template <typename Op>
struct IntegerElements : ElementsBase<Op, IntegerElements, Elements::Integer> {
};

template <typename Op>
struct Comparison : mlir::OpTrait::TraitBase<Op, Comparison> {
  static mlir::LogicalResult verifyRegionTrait(mlir::Operation *op) {
    return verifyComparison(op);
  }
};

} // namespace trait

class FusionOp;

/// One of the steps of a dsx.schedule.
struct ScheduleEntry {
  enum class Action : uint8_t { Compute, Send, Receive };

  /// The stage that the work's message goes to.
  int64_t getNextStage() const { return stage + (work == 'F' ? 1 : -1); }
  std::string str() const;

  Action action = Action::Compute;
  /// 'F', 'B' or 'W'.
  char work = 'F';
  uint16_t stage = 0;
  uint16_t microBatch = 0;
};

} // namespace dsx

#include "dialect/Interfaces.h.inc"

#define GET_OP_CLASSES
#include "dialect/Ops.h.inc"

namespace dsx {

/// Fails, showing both, unless `value` has this shape and element type.
mlir::LogicalResult expectTensor(mlir::Operation *op, llvm::StringRef what,
                                 mlir::Value value, llvm::ArrayRef<Size> shape,
                                 mlir::Type element);

/// As expectTensor, with the shape and element type of `like`.
mlir::LogicalResult expectLike(mlir::Operation *op, llvm::StringRef what,
                               mlir::Value value, TensorType like);

/// Fails, showing it, unless `value` has `rank` dimensions.
mlir::LogicalResult expectRank(mlir::Operation *op, llvm::StringRef what,
                               mlir::Value value, int64_t rank);
/// Fails unless `split` is one of a tensor of this shape.
mlir::LogicalResult expectSplit(mlir::Operation *op, SplitAttr split,
                                llvm::ArrayRef<Size> whole);
/// Checks an op that takes its first operand from the piece `from` to the piece
/// `to`, either of which may be null for the whole.
mlir::LogicalResult verifyResharding(mlir::Operation *op, SplitAttr from,
                                     SplitAttr to, TensorType result);
/// Checks an op that sends the rows of its first operand by the next two.
mlir::LogicalResult verifyMigration(mlir::Operation *op, TensorType result);

/// What `value` is a view of, or else itself.
mlir::Value skipViews(mlir::Value value);

/// Whether `op` is a cotangent, or a gradient from the next stage.
bool bringsGradient(mlir::Operation &op);

/// Whether `op` may give each rank another result for the same operands, as it
/// does if it draws from PyTorch's generator or runs a user's Python.
bool hasOwnEffects(mlir::Operation *op);

/// Whether the module around `op` is to round alike under any layout.
bool isReproducible(mlir::Operation *op);

/// Whether it is a sum of floats in such a module, whose order must not change.
bool isPinnedSum(mlir::Operation *op);

/// Whether a library computes it, whose rounding may depend on strides.
bool callsLibrary(mlir::Operation *op);

/// The first op of a joint function's backward, or the end of the function.
mlir::Block::iterator findBackward(FuncOp function);

/// The parameters that hold a quantized one are named after it, with these.
inline constexpr llvm::StringLiteral codesSuffix = ".codes",
                                     scalesSuffix = ".scales",
                                     factorsSuffix = ".factors";

/// An axis that spans hosts, with several of its ranks in each.
struct Levels {
  mlir::StringAttr whole, within, across;
};

/// Those of the axes that buckets travel along, by `dsx.host_ranks`.
llvm::SmallVector<Levels> listLevels(mlir::ModuleOp module);

/// The number of ranks that take part in a collective, or 0 for a bad axis.
int64_t countRanks(mlir::Operation *collective);

/// The pipeline of the module around `op`, or null.
PipelineOp findPipeline(mlir::Operation *op);

/// The iteration space of a fusion.
struct Domain {
  Shape shape;
  /// The dimensions that its reductions run over.
  llvm::SmallVector<int64_t> reduced;

  /// The space of one op that can be fused.
  static Domain of(mlir::Operation *op);
  /// The space that covers both, if there is one.
  std::optional<Domain> join(const Domain &other) const;
  /// Whether a kernel visits each element of such a tensor exactly once.
  bool canStore(llvm::ArrayRef<Size> tensor) const;
};

/// Whether `op` may stand inside a dsx.fusion.
bool isFusible(mlir::Operation *op);

/// Whether it is the table of a dsx.take, which is not read along the domain.
bool isTable(mlir::OpOperand &use);

/// The domain of a valid fusion.
Domain getDomain(FusionOp fusion);

/// A type as signatures show it, for messages.
std::string describe(mlir::Type type);

/// Wraps the location of a costly op that a backward recomputes.
inline constexpr llvm::StringLiteral recomputedName = "recomputed";

/// What a location says of an op.
struct Origin {
  explicit Origin(mlir::Location location);

  /// The module's path. What its backward computes is the module's too.
  llvm::StringRef module;
  llvm::StringRef file;
  unsigned line = 0;
  /// It is of a gradient, and no forward op that is recomputed for one.
  bool backward = false;
};

/// A location as "model.norm (modeling_llama.py:41)".
std::string describe(mlir::Location location);

/// Reads what Size::str writes, within the limits of dialect/Limits.h.
mlir::ParseResult parseSize(mlir::AsmParser &parser, Size &size);

} // namespace dsx
