// The ranges are those of torch.profiler.record_function, so the profiler also
// links them to the kernels that they start on a GPU.

#include "frontend/binding/Profiling.h"

#include "runtime/program/Names.h"

#include <ATen/record_function.h>

namespace dsx {

Outcome runProfiled(Executable &executable, const std::string &name,
                    Call &call) {
  at::RecordFunction whole(at::RecordScope::USER_SCOPE);
  if (!whole.isActive())
    return executable.run(name, call);
  whole.before("dsx::" + name);
  const proto::Function &function = executable.getFunction(name);
  call.observe = [&](const proto::Instruction &instruction) {
    auto range =
        std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
    range->before(nameModule(instruction.module()) + ": " +
                  describeAction(function, instruction));
    return range;
  };
  return executable.run(name, call);
}

} // namespace dsx
