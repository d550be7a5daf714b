// Picks the action for each instruction, and sets libtorch's modes for them.

#include "runtime/libtorch/TorchBackend.h"

#include "runtime/libtorch/Actions.h"
#include "runtime/program/Error.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace dsx {

/// libtorch's own message ends in a C++ stack trace.
template <typename Body>
static void withoutBacktrace(const Body &body) {
  try {
    body();
  } catch (const c10::Error &error) {
    fail(error.what_without_backtrace());
  }
}

TensorAction
TorchBackend::prepareOnTensors(const proto::Instruction &instruction) {
  switch (instruction.action_case()) {
  case proto::Instruction::kCopy:
    return runCopy;
  case proto::Instruction::kMatmul:
    return [this](const TensorTask &task) { multiply(readMatmul(task)); };
  case proto::Instruction::kEmbedding:
    return runEmbedding;
  case proto::Instruction::kEmbeddingGrad:
    return runEmbeddingGrad;
  case proto::Instruction::kAttention:
    return [this](const TensorTask &task) {
      if (Attention attention(task); !attention.isEmpty())
        return attend(attention);
      for (size_t index = 0; index < task.outputs.size(); ++index)
        task.getOutput(index).zero_();
    };
  case proto::Instruction::kExperts:
    return [this](const TensorTask &task) {
      runExperts(task, [this](Matmul matmul) { multiply(std::move(matmul)); });
    };
  case proto::Instruction::kDispatch:
    return prepareDispatch(instruction.dispatch(), matmulType);
  default:
    fail("there is no action for this instruction");
  }
}

Backend::Action TorchBackend::prepare(const proto::Instruction &instruction) {
  if (instruction.has_launch())
    return prepareLaunch(instruction.launch());
  return [this, action = prepareOnTensors(instruction)](const Task &task) {
    withoutBacktrace([&] { action({task, device}); });
  };
}

std::byte *TorchBackend::keep(std::string_view bytes) {
  at::Tensor source =
      viewBytes(reinterpret_cast<const std::byte *>(bytes.data()),
                std::ssize(bytes), at::kCPU);
  literals.push_back(
      source.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true));
  return static_cast<std::byte *>(literals.back().data_ptr());
}

std::shared_ptr<std::byte> TorchBackend::allocate(int64_t bytes) {
  auto owner = std::make_shared<at::Tensor>(
      at::empty({bytes}, at::device(device).dtype(at::kByte)));
  return {owner, static_cast<std::byte *>(owner->data_ptr())};
}

void TorchBackend::copy(std::byte *to, const std::byte *from, int64_t bytes) {
  if (bytes == 0)
    return;
  at::Tensor target = viewBytes(to, bytes, device);
  from ? target.copy_(viewBytes(from, bytes, device)) : target.zero_();
}

std::vector<int64_t> TorchBackend::read(const Operand &counts) {
  return readCounts(viewOperand(counts, device));
}

void TorchBackend::enter(int64_t bytes,
                         const std::function<void(std::byte *)> &body) {
  // The program already holds the gradients and the casts.
  c10::AutoGradMode noGrad(false);
  c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  c10::DeviceGuard onDevice(device);
  lendArena(bytes, body);
}

} // namespace dsx
