// Picks the CPU's action for each instruction.

#include "runtime/cpu/CpuBackend.h"

#include "runtime/cpu/Actions.h"
#include "runtime/cpu/Arena.h"
#include "runtime/cpu/HostCode.h"
#include "runtime/program/Error.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace dsx {
namespace {

/// libtorch's own message ends in a C++ stack trace.
Backend::Action withoutBacktrace(void (*action)(const Task &)) {
  return [action](const Task &task) {
    try {
      action(task);
    } catch (const c10::Error &error) {
      fail(error.what_without_backtrace());
    }
  };
}

class CpuBackend final : public Backend {
public:
  explicit CpuBackend(const proto::Program &program) : code(program) {}

  Action prepare(const proto::Instruction &instruction) override {
    switch (instruction.action_case()) {
    case proto::Instruction::kLaunch:
      return code.prepare(instruction.launch());
    case proto::Instruction::kCopy:
      return withoutBacktrace(runCopy);
    case proto::Instruction::kMatmul:
      return withoutBacktrace(runMatmul);
    case proto::Instruction::kEmbedding:
      return withoutBacktrace(runEmbedding);
    case proto::Instruction::kEmbeddingGrad:
      return withoutBacktrace(runEmbeddingGrad);
    case proto::Instruction::kAttention:
      return withoutBacktrace(runAttention);
    case proto::Instruction::kDispatch:
      return prepareDispatch(instruction.dispatch());
    default:
      fail("the CPU has no action for this instruction");
    }
  }

  void enter(int64_t bytes,
             const std::function<void(std::byte *)> &body) override {
    // The program already holds the gradients and the casts.
    c10::AutoGradMode noGrad(false);
    c10::impl::ExcludeDispatchKeyGuard noAutocast(
        c10::autocast_dispatch_keyset);
    Arena::getShared().lend(bytes, body);
  }

private:
  HostCode code;
};

} // namespace

std::unique_ptr<Backend> makeCpuBackend(const proto::Program &program) {
  return std::make_unique<CpuBackend>(program);
}

} // namespace dsx
