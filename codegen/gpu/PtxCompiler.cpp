// From the gpu dialect through NVVM and LLVM IR to PTX.

#include "codegen/gpu/GpuTarget.h"
#include "codegen/kernel/Lowering.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/Module.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;

namespace dsx {
namespace {

OwningOpRef<ModuleOp> merge(ArrayRef<Kernel *> kernels) {
  OpBuilder builder(kernels.front()->module->getContext());
  OwningOpRef<ModuleOp> all = ModuleOp::create(builder.getUnknownLoc());
  for (Kernel *kernel : kernels) {
    Operation *entry =
        SymbolTable::lookupSymbolIn(*kernel->module, kernel->call.symbol);
    entry->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(),
                   builder.getUnitAttr());
    entry->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                   builder.getDenseI32ArrayAttr({kernel->call.threads}));
    // Otherwise ptxas spills a few registers to fit one more block.
    entry->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                   builder.getI32IntegerAttr(1));
    // Kernels declare their shared memory under one name.
    for (Operation &op : llvm::make_early_inc_range(*kernel->module->getBody()))
      if (!all->lookupSymbol(SymbolTable::getSymbolName(&op)))
        op.moveBefore(all->getBody(), all->getBody()->end());
  }
  return all;
}

llvm::Expected<std::string> findLibdevice(StringRef given) {
  if (!given.empty())
    return given.str();
  using llvm::sys::Process;
  for (const std::string &toolkit : {Process::GetEnv("CUDA_HOME").value_or(""),
                                     Process::GetEnv("CUDA_PATH").value_or(""),
                                     {"/usr/local/cuda"}})
    if (std::string path = toolkit + "/nvvm/libdevice/libdevice.10.bc";
        !toolkit.empty() && llvm::sys::fs::exists(path))
      return path;
  return llvm::createStringError(
      "CUDA kernels need NVIDIA's libdevice.10.bc, and no CUDA toolkit was "
      "found; set CUDA_HOME, or pass the file as --libdevice");
}

/// Copies in the functions that `module` calls, for it alone to use.
llvm::Error linkLibdevice(llvm::Module &module, StringRef given) {
  if (llvm::none_of(module, [](const llvm::Function &function) {
        return function.getName().starts_with("__nv_");
      }))
    return llvm::Error::success();
  llvm::Expected<std::string> path = findLibdevice(given);
  if (!path)
    return path.takeError();
  auto file = llvm::MemoryBuffer::getFile(*path);
  if (!file)
    return llvm::createFileError(*path, file.getError());
  auto library =
      llvm::getOwningLazyBitcodeModule(std::move(*file), module.getContext());
  if (!library)
    return llvm::createFileError(*path, library.takeError());
  (*library)->setTargetTriple(module.getTargetTriple());
  (*library)->setDataLayout(module.getDataLayout());
  if (llvm::Linker::linkModules(module, std::move(*library),
                                llvm::Linker::LinkOnlyNeeded))
    return llvm::createStringError("cannot link " + *path);
  for (llvm::Function &function : module) {
    if (function.isIntrinsic() ||
        function.getCallingConv() == llvm::CallingConv::PTX_Kernel)
      continue;
    if (!function.isDeclaration())
      function.setLinkage(llvm::GlobalValue::InternalLinkage);
    else if (function.getName().starts_with("__nv_"))
      return llvm::createStringError(*path + " is not libdevice: it lacks " +
                                     function.getName());
  }
  return llvm::Error::success();
}

std::unique_ptr<llvm::TargetMachine> createMachine(StringRef chip) {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  // The oldest PTX that knows the chip, so that older drivers can load it.
  bool blackwell = chip.size() > StringRef("sm_90").size();
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, chip, blackwell ? "+ptx87" : "+ptx78",
                                {}, std::nullopt));
}

} // namespace

void registerGpuDialects(DialectRegistry &registry) {
  registry.insert<gpu::GPUDialect, NVVM::NVVMDialect>();
  registerNVVMDialectTranslation(registry);
}

llvm::Expected<std::string> compileToPtx(ArrayRef<Kernel *> kernels,
                                         StringRef chip, StringRef libdevice) {
  OwningOpRef<ModuleOp> module = merge(kernels);
  std::unique_ptr<llvm::TargetMachine> machine = createMachine(chip);
  llvm::LLVMContext context;
  auto translated = lowerToLlvm(
      *module, context, *machine,
      [](const LLVMTypeConverter &types, RewritePatternSet &patterns) {
        // They come first, and turn mathematical functions into libdevice's.
        populateGpuToNVVMConversionPatterns(types, patterns, /*benefit=*/2);
      });
  if (!translated)
    return translated.takeError();
  if (llvm::Error error = linkLibdevice(**translated, libdevice))
    return error;
  return optimizeAndEmit(**translated, *machine, "default<O2>",
                         llvm::CodeGenFileType::AssemblyFile);
}

} // namespace dsx
