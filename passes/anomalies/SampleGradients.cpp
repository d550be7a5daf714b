// Asks codegen for samples of each packed bucket.

#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SAMPLEGRADIENTS
#include "passes/Passes.h.inc"

namespace {

struct SampleGradientsPass : impl::SampleGradientsBase<SampleGradientsPass> {
  void runOnOperation() override {
    getOperation()->setAttr(samplesAttrName, UnitAttr::get(&getContext()));
  }
};

} // namespace
} // namespace dsx
