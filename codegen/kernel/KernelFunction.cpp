// Builds a kernel's signature as its body asks for scalars.

#include "codegen/kernel/KernelFunction.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace dsx {
namespace {

constexpr llvm::StringLiteral entryName = "kernel";

LLVM::LLVMFunctionType makeSignature(ArrayRef<Type> arguments) {
  return LLVM::LLVMFunctionType::get(
      LLVM::LLVMVoidType::get(arguments.front().getContext()), arguments);
}

LLVM::LLVMFuncOp addEntry(ImplicitLocOpBuilder &builder, ModuleOp module,
                          size_t pointers, size_t integers) {
  SmallVector<Type> arguments(pointers,
                              LLVM::LLVMPointerType::get(builder.getContext()));
  arguments.append(integers, builder.getI64Type());
  builder.setInsertionPointToEnd(module.getBody());
  auto function =
      LLVM::LLVMFuncOp::create(builder, entryName, makeSignature(arguments));
  builder.setInsertionPointToStart(function.addEntryBlock(builder));
  return function;
}

} // namespace

LLVM::LLVMFuncOp Kernel::getEntry() const {
  return module.get().lookupSymbol<LLVM::LLVMFuncOp>(entryName);
}

KernelFunction::KernelFunction(FusionOp fusion, bool hasScratch,
                               unsigned ranges)
    : builder(UnknownLoc::get(fusion.getContext()), fusion.getContext()) {
  kernel.module = ModuleOp::create(builder.getLoc());
  kernel.views =
      fusion->getNumOperands() + fusion->getNumResults() + (hasScratch ? 1 : 0);
  entry = &addEntry(builder, *kernel.module, kernel.views, 1 + ranges).front();
  unsigned next = 0;
  for (Value tensor : llvm::concat<Value>(fusion.getBody()->getArguments(),
                                          fusion.getResults()))
    pointers[tensor] = entry->getArgument(next++);
}

Value KernelFunction::addScalar(Size size) {
  kernel.call.scalars.push_back(size);
  return entry->addArgument(builder.getI64Type(), builder.getLoc());
}

Value KernelFunction::valueOf(Size size) {
  if (std::optional<int64_t> constant = size.getConstant())
    return arith::ConstantIntOp::create(builder, *constant, 64);
  for (auto [known, value] : scalars)
    if (known == size)
      return value;
  return scalars.emplace_back(size, addScalar(size)).second;
}

Values KernelFunction::loop(Value begin, Value end, Size step,
                            ValueRange carried,
                            function_ref<Values(Value, ValueRange)> body) {
  auto op = scf::ForOp::create(builder, begin, end, valueOf(step), carried,
                               [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToEnd(op.getBody());
  scf::YieldOp::create(builder,
                       body(op.getInductionVar(), op.getRegionIterArgs()));
  return op.getResults();
}

void KernelFunction::branch(Value condition, function_ref<void()> onTrue,
                            function_ref<void()> onFalse) {
  auto op = scf::IfOp::create(builder, condition, static_cast<bool>(onFalse));
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(op.thenBlock());
  onTrue();
  if (!onFalse)
    return;
  builder.setInsertionPointToStart(op.elseBlock());
  onFalse();
}

Kernel KernelFunction::finish() {
  LLVM::ReturnOp::create(builder, ValueRange());
  kernel.getEntry().setFunctionType(
      makeSignature(llvm::to_vector(entry->getArgumentTypes())));
  return std::move(kernel);
}

LLVM::LLVMFuncOp replaceEntry(Kernel &kernel, StringRef name,
                              ImplicitLocOpBuilder &builder) {
  LLVM::LLVMFuncOp old = kernel.getEntry();
  old.setSymName(name);
  old.setLinkage(LLVM::Linkage::Internal);
  addEntry(builder, *kernel.module, /*pointers=*/2, /*integers=*/3);
  return old;
}

void packArguments(Kernel &kernel) {
  ImplicitLocOpBuilder builder(kernel.module->getLoc(),
                               kernel.module->getContext());
  LLVM::LLVMFuncOp body = replaceEntry(kernel, "body", builder);
  ValueRange packed = builder.getBlock()->getArguments();
  Values arguments;
  auto unpack = [&](Value array, Type type, size_t count) {
    for (size_t index = 0; index < count; ++index) {
      Value address = LLVM::GEPOp::create(
          builder, array.getType(), type, array,
          ArrayRef<LLVM::GEPArg>(static_cast<int32_t>(index)));
      arguments.push_back(LLVM::LoadOp::create(builder, type, address));
    }
  };
  size_t scalars = kernel.call.scalars.size();
  unpack(packed[0], packed[0].getType(), kernel.views);
  llvm::append_range(arguments, packed.slice(2, body.getNumArguments() -
                                                    kernel.views - scalars));
  unpack(packed[1], builder.getI64Type(), scalars);
  LLVM::CallOp::create(builder, body, arguments);
  LLVM::ReturnOp::create(builder, ValueRange());
}

} // namespace dsx
