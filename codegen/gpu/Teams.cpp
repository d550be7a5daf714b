// Shuffles combine within a warp, and shared memory across warps. The order is
// fixed, so results are the same at each run and in each member.

#include "codegen/gpu/Teams.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

using namespace mlir;

namespace dsx {

int64_t countMembers(TeamShape shape) {
  constexpr int64_t members[] = {1, warpSize, blockSize, blockSize / warpSize};
  return members[static_cast<size_t>(shape)];
}

Teams::Teams(KernelFunction &function, TeamShape shape, int64_t floats)
    : function(function), builder(function.builder), shape(shape),
      floats(floats) {
  auto toInteger = [&](Value index) -> Value {
    return arith::IndexCastUIOp::create(builder, builder.getI64Type(), index);
  };
  block = toInteger(gpu::BlockIdOp::create(builder, gpu::Dimension::x));
  thread = toInteger(gpu::ThreadIdOp::create(builder, gpu::Dimension::x));
  // Neighbouring threads must touch neighbouring memory.
  bool columns = shape == TeamShape::Column;
  Value run = function.valueOf(columns ? warpSize : countMembers(shape));
  team = function.make<arith::DivUIOp>(thread, run);
  member = function.make<arith::RemUIOp>(thread, run);
  if (columns)
    std::swap(team, member);
}

/// The scalar of the thread `distance` away. A shuffle moves 32 bits.
Value Teams::shuffle(Value scalar, int64_t distance) {
  Type type = scalar.getType(), i64 = builder.getI64Type();
  unsigned bits = type.getIntOrFloatBitWidth();
  Type integer = builder.getIntegerType(bits);
  Value own = builder.createOrFold<arith::BitcastOp>(integer, scalar);
  if (bits < 64)
    own = arith::ExtUIOp::create(builder, i64, own);
  Value other = function.valueOf(0);
  for (int64_t low = 0; low < bits; low += 32) {
    Value word = arith::TruncIOp::create(
        builder, builder.getI32Type(),
        function.make<arith::ShRUIOp>(own, function.valueOf(low)));
    word = gpu::ShuffleOp::create(builder, word, static_cast<int32_t>(distance),
                                  warpSize, gpu::ShuffleMode::XOR)
               .getShuffleResult();
    other = function.make<arith::OrIOp>(
        other,
        function.make<arith::ShLIOp>(arith::ExtUIOp::create(builder, i64, word),
                                     function.valueOf(low)));
  }
  if (bits < 64)
    other = arith::TruncIOp::create(builder, integer, other);
  return builder.createOrFold<arith::BitcastOp>(type, other);
}

int64_t Teams::countCombiningWords() const {
  return blockSize * (shape == TeamShape::Column ? widestVector : 1);
}

Value Teams::findOwn(int64_t index) {
  Value shared = getShared();
  Value own = function.make<arith::AddIOp>(
      function.make<arith::MulIOp>(team, function.valueOf(floats)),
      function.valueOf(2 * countCombiningWords() + index));
  return LLVM::GEPOp::create(builder, shared.getType(), builder.getF32Type(),
                             shared, ValueRange(own));
}

Value Teams::getShared() {
  int64_t words =
      countCombiningWords() + blockSize / countMembers(shape) * floats / 2;
  // Kernels are linked into one module.
  std::string name = "dsx_shared_" + std::to_string(words);
  ModuleOp module = *function.kernel.module;
  auto global = module.lookupSymbol<LLVM::GlobalOp>(name);
  if (!global) {
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPointToStart(module.getBody());
    global = LLVM::GlobalOp::create(
        builder, LLVM::LLVMArrayType::get(builder.getI64Type(), words),
        /*isConstant=*/false, LLVM::Linkage::Internal, name, Attribute(),
        /*alignment=*/64, sharedAddressSpace);
  }
  return LLVM::AddressOfOp::create(builder, global);
}

/// Combines the threads that have the same place in their warps.
Value Teams::combineWarps(const Reduction &reduction, Value sums) {
  LaneOps lanes(builder, cast<VectorType>(sums.getType()).getDimSize(0));
  Value shared = getShared(), own = lanes.toMemory(sums, reduction.type);
  auto slot = [&](Value index) -> Value {
    return LLVM::GEPOp::create(builder, shared.getType(), own.getType(), shared,
                               ValueRange(index));
  };
  LLVM::StoreOp::create(builder, own, slot(thread));
  gpu::BarrierOp::create(builder);
  Value place =
      function.make<arith::RemUIOp>(thread, function.valueOf(warpSize));
  Value total;
  for (int64_t first = 0; first < blockSize; first += warpSize) {
    Value index = function.make<arith::AddIOp>(place, function.valueOf(first));
    Value term = lanes.fromMemory(
        LLVM::LoadOp::create(builder, own.getType(), slot(index)),
        reduction.type);
    total =
        total ? lanes.combine(reduction.getKind(), reduction.type, total, term)
              : term;
  }
  // The next reduction writes to the same memory.
  gpu::BarrierOp::create(builder);
  return total;
}

Value Teams::combine(const Reduction &reduction, Value sums) {
  if (shape == TeamShape::Column)
    return combineWarps(reduction, sums);
  StringRef kind = reduction.getKind();
  LaneOps lanes(builder, cast<VectorType>(sums.getType()).getDimSize(0));
  LaneOps single(builder, 1);
  auto first = [&](Value vector) { return lanes.extract(vector, 0); };
  Value sum =
      single.splat(first(lanes.combineLanes(kind, reduction.type, sums)));
  for (int64_t distance = warpSize / 2; distance > 0; distance /= 2)
    sum = single.combine(kind, reduction.type, sum,
                         single.splat(shuffle(first(sum), distance)));
  if (shape == TeamShape::Block)
    sum = combineWarps(reduction, sum);
  return lanes.splat(first(sum));
}

} // namespace dsx
