// The function of one kernel while it is written, whatever the target.

#pragma once

#include "dialect/Ops.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/OwningOpRef.h"

namespace dsx {

/// How to launch a kernel; see Launch in Program.proto.
struct KernelCall {
  std::string symbol;
  llvm::SmallVector<Size> scalars;
  Size work, itemSize;
  /// In a block of a GPU kernel; 0 for the host.
  int32_t threads = 0;
  /// Scratch memory, in words of 8 bytes. Unless it is 0, it is the last view.
  Size scratch;
  /// Of its large views, it reads only the scratch memory.
  bool combinesParts = false;
};

/// A module whose entry is named `kernel`, in the scf, vector, arith, math and
/// gpu dialects on LLVM pointers. Sizes that are not constant become scalars,
/// so equal fusions give equal modules.
struct Kernel {
  mlir::OwningOpRef<mlir::ModuleOp> module;
  KernelCall call;
  size_t views = 0;

  mlir::LLVM::LLVMFuncOp getEntry() const;
};

using Values = llvm::SmallVector<mlir::Value>;

/// The arguments are a pointer for each view, the seed, `ranges` integers for
/// the target's own use, and then the scalars.
class KernelFunction {
public:
  KernelFunction(FusionOp fusion, bool hasScratch, unsigned ranges);

  /// `tensor` is an argument of the fusion's body, or a result of the fusion.
  mlir::Value getPointer(mlir::Value tensor) const {
    return pointers.at(tensor);
  }
  mlir::Value getScratch() const {
    return entry->getArgument(kernel.views - 1);
  }
  mlir::Value getSeed() const { return entry->getArgument(kernel.views); }
  mlir::Value getRange(unsigned index) const {
    return entry->getArgument(kernel.views + 1 + index);
  }

  /// Passes `size` at run time, even if it is a constant.
  mlir::Value addScalar(Size size);
  mlir::Value valueOf(Size size);

  template <typename Op>
  mlir::Value make(mlir::Value lhs, mlir::Value rhs) {
    return Op::create(builder, lhs, rhs);
  }

  Values loop(mlir::Value begin, mlir::Value end, Size step,
              mlir::ValueRange carried,
              llvm::function_ref<Values(mlir::Value, mlir::ValueRange)> body);
  void branch(mlir::Value condition, llvm::function_ref<void()> onTrue,
              llvm::function_ref<void()> onFalse = nullptr);

  Kernel finish();

  Kernel kernel;
  mlir::ImplicitLocOpBuilder builder;

private:
  mlir::Block *entry = nullptr;
  llvm::DenseMap<mlir::Value, mlir::Value> pointers;
  llvm::SmallVector<std::pair<Size, mlir::Value>> scalars;
};

/// Makes the kernel's entry internal under `name`, and adds an entry with the
/// signature of a host Launch. The builder is left inside that, which is empty.
mlir::LLVM::LLVMFuncOp replaceEntry(Kernel &kernel, llvm::StringRef name,
                                    mlir::ImplicitLocOpBuilder &builder);

/// Gives the kernel the signature of a host Launch, whose `begin` and `end` go
/// to its ranges if it has any.
void packArguments(Kernel &kernel);

} // namespace dsx
