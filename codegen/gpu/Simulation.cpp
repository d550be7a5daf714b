// Replaces what only a GPU can do with calls, and leaves the rest as it is.

#include "codegen/gpu/GpuTarget.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

class Simulation {
public:
  explicit Simulation(ModuleOp module)
      : builder(module.getLoc(), module.getContext()), module(module) {}

  /// A null `result` stands for none.
  Value call(StringRef name, Type result, ValueRange arguments) {
    auto callee = module.lookupSymbol<LLVM::LLVMFuncOp>(name);
    if (!callee) {
      OpBuilder::InsertionGuard guard(builder);
      builder.setInsertionPointToStart(module.getBody());
      callee = LLVM::LLVMFuncOp::create(
          builder, name,
          LLVM::LLVMFunctionType::get(
              result ? result : LLVM::LLVMVoidType::get(module.getContext()),
              llvm::to_vector(arguments.getTypes())));
    }
    auto op = LLVM::CallOp::create(builder, callee, arguments);
    return result ? op.getResult() : Value();
  }

  Value integer(int64_t value) {
    return arith::ConstantIntOp::create(builder, value, 64);
  }

  void rewrite(Operation *op) {
    builder.setInsertionPoint(op);
    auto replace = [&](Value value) {
      op->getResult(0).replaceAllUsesWith(value);
      op->erase();
    };
    auto index = [&](StringRef name) -> Value {
      return arith::IndexCastUIOp::create(builder, builder.getIndexType(),
                                          call(name, builder.getI64Type(), {}));
    };
    llvm::TypeSwitch<Operation *>(op)
        .Case([&](gpu::BlockIdOp) { replace(index("dsxGetBlock")); })
        .Case([&](gpu::ThreadIdOp) { replace(index("dsxGetThread")); })
        .Case([&](gpu::ShuffleOp shuffle) {
          replace(call("dsxShuffleXor", builder.getI32Type(),
                       {shuffle.getValue(), shuffle.getOffset()}));
        })
        .Case([&](gpu::BarrierOp) {
          call("dsxBarrier", nullptr, {});
          op->erase();
        })
        .Case([&](LLVM::AddressOfOp address) {
          replace(call("dsxGetShared", address.getType(), {}));
        })
        .Case([&](LLVM::GlobalOp) { op->erase(); })
        // A GPU faults where the host would not.
        .Case<LLVM::LoadOp, LLVM::StoreOp>([&](auto access) {
          IntegerAttr alignment = access.getAlignmentAttr();
          if (!alignment)
            return;
          // Pointers to shared memory are of another type.
          Value address = LLVM::PtrToIntOp::create(
              builder, builder.getI64Type(), access.getAddr());
          call("dsxCheckAlignment", nullptr,
               {address, integer(alignment.getInt())});
        });
  }

  ImplicitLocOpBuilder builder;

private:
  ModuleOp module;
};

} // namespace

void prepareForSimulation(Kernel &kernel) {
  Simulation simulation(*kernel.module);
  kernel.module->walk([&](Operation *op) { simulation.rewrite(op); });
  packArguments(kernel);

  ImplicitLocOpBuilder &builder = simulation.builder;
  LLVM::LLVMFuncOp thread = replaceEntry(kernel, "thread", builder);
  Values arguments(builder.getBlock()->getArguments());
  arguments.push_back(LLVM::AddressOfOp::create(builder, thread));
  arguments.push_back(simulation.integer(kernel.call.threads));
  simulation.call("dsxRunBlocks", nullptr, arguments);
  LLVM::ReturnOp::create(builder, ValueRange());
}

} // namespace dsx
