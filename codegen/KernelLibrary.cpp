// Chooses the generator and the compiler for the target.

#include "codegen/KernelLibrary.h"

#include "codegen/gpu/GpuTarget.h"
#include "codegen/host/HostTarget.h"
#include "codegen/kernel/Digest.h"

using namespace mlir;

namespace dsx {

SmallVector<KernelCall, 2> KernelLibrary::add(FusionOp fusion,
                                              ArrayRef<Strided> inputs,
                                              ArrayRef<Strided> outputs) {
  if (options.outline)
    return {KernelCall()};
  LoopNest nest(fusion, inputs, outputs);
  std::vector<Kernel> built;
  if (options.target.kind == Target::Kind::Cpu)
    built.push_back(buildHostKernel(fusion, nest));
  else
    built = buildGpuKernels(fusion, nest);

  SmallVector<KernelCall, 2> calls;
  for (Kernel &kernel : built) {
    if (options.target.kind == Target::Kind::Simulated)
      prepareForSimulation(kernel);
    std::string text;
    llvm::raw_string_ostream out(text);
    (*kernel.module)
        ->print(out, OpPrintingFlags().assumeVerified().useLocalScope());
    kernel.call.symbol = "kernel_" + digest(text);
    kernel.getEntry().setSymName(kernel.call.symbol);
    calls.push_back(kernel.call);
    kernels.try_emplace(calls.back().symbol, std::move(kernel));
  }
  return calls;
}

llvm::Error KernelLibrary::compileInto(proto::Program &program) {
  bool onDevice = options.target.kind == Target::Kind::Cuda;
  if (onDevice)
    program.set_chip(options.target.chip);
  else
    for (const std::string &feature : getHostFeatures())
      program.add_host_features(feature);
  if (kernels.empty())
    return llvm::Error::success();
  auto all = llvm::to_vector(
      llvm::make_pointer_range(llvm::make_second_range(kernels)));
  if (onDevice)
    return compileToPtx(all, options.target.chip, options.libdevice)
        .moveInto(*program.mutable_ptx());
  return linkForHost(all, options.kernelCache)
      .moveInto(*program.mutable_host_code());
}

} // namespace dsx
