// A call that goes hands on the results of the second call of its block, and
// its backward those of the last call's, which runs first.

#include "passes/analysis/Liveness.h"
#include "planner/Model.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {
namespace {

CallGradOp findGrad(CallOp call) {
  return call.getCall().hasOneUse()
             ? dyn_cast<CallGradOp>(*call.getCall().user_begin())
             : nullptr;
}

bool canDrop(CallOp call, CallOp earlier, CallOp last) {
  if (!llvm::equal(call.getOutputs().getTypes(),
                   earlier.getOutputs().getTypes()))
    return false;
  CallGradOp own = findGrad(call), other = findGrad(last);
  if (!own || !other)
    return call.getCall().use_empty() && last.getCall().use_empty();
  return own.getInputs() == other.getInputs() && other->isBeforeInBlock(own) &&
         llvm::equal(own.getResultTypes(), other.getResultTypes());
}

void drop(CallOp call, CallOp earlier, CallOp last) {
  if (CallGradOp grad = findGrad(call)) {
    for (Operation *user : llvm::to_vector(grad->getUsers()))
      if (isa<GradientOp>(user))
        user->erase();
    grad->replaceAllUsesWith(findGrad(last));
    grad.erase();
  }
  call.getOutputs().replaceAllUsesWith(earlier.getOutputs());
  call.erase();
}

void dropUnusedParameters(ModuleOp module, FuncOp step) {
  eraseDeadOps(step);
  DenseSet<StringRef> used;
  module.walk([&](WeightOp weight) { used.insert(weight.getTarget()); });
  for (GradientOp gradient : llvm::to_vector(step.getOps<GradientOp>()))
    if (!used.contains(gradient.getTarget()))
      gradient.erase();
  for (ParameterOp parameter : llvm::to_vector(module.getOps<ParameterOp>()))
    // The parts of a quantized weight are named after it.
    if (StringRef name = parameter.getSymName();
        !used.contains(name) && !used.contains(name.rsplit('.').first))
      parameter.erase();
}

} // namespace

double Copies::count(StringRef path) const {
  for (; !path.empty(); path = path.take_front(path.rfind('.') + 1).rtrim('.'))
    if (auto found = blocks.find(std::string_view(path)); found != blocks.end())
      return found->second;
  return 1;
}

Copies sampleLayers(ModuleOp module) {
  Copies copies;
  auto step = module.lookupSymbol<FuncOp>("step");
  llvm::MapVector<StringRef, SmallVector<CallOp>> blocks;
  std::map<StringRef, int> runs;
  for (CallOp call : step.getOps<CallOp>()) {
    blocks[call.getTarget()].push_back(call);
    ++runs[call.getPath()];
  }
  for (auto &[name, calls] : blocks) {
    // A module that runs twice has its weights once.
    if (calls.size() < 4 || llvm::any_of(calls, [&](CallOp call) {
          return runs[call.getPath()] > 1;
        }))
      continue;
    CallOp typical = calls[1], last = calls.back();
    double &count = copies.blocks[typical.getPath().str()] = 1;
    for (CallOp call : ArrayRef(calls).drop_front(2).drop_back()) {
      if (!canDrop(call, typical, last))
        continue;
      drop(call, typical, last);
      ++count;
    }
  }
  if (!copies.blocks.empty())
    dropUnusedParameters(module, step);
  return copies;
}

} // namespace dsx
