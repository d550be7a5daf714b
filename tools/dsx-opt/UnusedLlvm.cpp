// Stands in for parts of LLVM that LLD refers to for link-time optimisation,
// which linking kernels never uses. They would double the size of dsx-opt.

#include "llvm/Plugins/PassPlugin.h"

/// The build points the set-up function of each unused back end here.
extern "C" void dsxSkipBackEnd() {}

/// Debian builds the Polly optimiser into LLVM's LTO, but packages it apart.
llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "Polly", "unused",
          [](llvm::PassBuilder &) {}};
}
