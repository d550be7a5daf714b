// Picks the action for each instruction, and sets libtorch's modes for them.

#include "runtime/libtorch/TorchBackend.h"

#include "runtime/libtorch/Actions.h"
#include "runtime/program/Error.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <map>

namespace dsx {

namespace {

struct Structure {
  std::shared_ptr<const BandedMask> mask;
  AttentionKernel attendToBands;
};

/// By Attention.structure, those of the function that this thread runs. So the
/// host reads segments once, however many layers use them.
thread_local std::map<int, Structure> structures;

} // namespace

/// libtorch's own message ends in a C++ stack trace.
template <typename Body>
static void withoutBacktrace(const Body &body) {
  try {
    body();
  } catch (const c10::Error &error) {
    fail(error.what_without_backtrace());
  }
}

AttentionKernel
TorchBackend::planBands(std::shared_ptr<const BandedMask> mask) {
  return [this, mask = std::move(mask)](const Attention &attention) {
    runInTiles(attention, *mask, mask->bands,
               [this](const Attention &tile) { attend(tile); });
  };
}

void TorchBackend::runExperts(const TensorTask &task) {
  runHostExperts(task, [this](Matmul matmul) { multiply(std::move(matmul)); });
}

void TorchBackend::runAttention(const TensorTask &task) {
  Attention attention(task);
  const proto::Attention &action = task.instruction.attention();
  if (attention.isEmpty()) {
    for (size_t index = 0; index < task.outputs.size(); ++index)
      task.getOutput(index).zero_();
    return;
  }
  if (!action.has_structure())
    return attend(attention);
  auto &[mask, attendToBands] = structures[action.structure()];
  if (!mask) {
    mask = std::make_shared<BandedMask>(attention.findBands());
    attendToBands = planBands(mask);
  }
  clearResults(attention, *mask);
  attendToBands(attention);
  if (!attention.blindAverages)
    return;
  attention.isFlat = true;
  for (const Band &band : mask->blind)
    if (band.keys.size() > 0)
      runInTiles(attention, *mask, {&band, 1}, runPlainAttention);
}

TensorAction
TorchBackend::prepareOnTensors(const proto::Instruction &instruction) {
  switch (instruction.action_case()) {
  case proto::Instruction::kCopy:
    return runCopy;
  case proto::Instruction::kMatmul:
    if (instruction.matmul().has_scales())
      return
          [this](const TensorTask &task) { runScaledMatmul(task, matmulType); };
    return [this](const TensorTask &task) {
      Matmul matmul = readMatmul(task);
      // An empty chunk of a batch must not cost a pass over the weights.
      bool addsNothing =
          matmul.lhs.numel() == 0 && matmul.addend.is_same(matmul.output);
      if (matmul.output.numel() > 0 && !addsNothing)
        multiply(std::move(matmul));
    };
  case proto::Instruction::kEmbedding:
    return runEmbedding;
  case proto::Instruction::kEmbeddingGrad:
    return runEmbeddingGrad;
  case proto::Instruction::kAttention:
    return [this](const TensorTask &task) { runAttention(task); };
  case proto::Instruction::kScan:
    return runScan;
  case proto::Instruction::kExperts:
    return [this](const TensorTask &task) { runExperts(task); };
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

std::vector<std::vector<int64_t>>
TorchBackend::read(std::span<const Operand> counts) {
  std::vector<at::Tensor> parts;
  for (const Operand &each : counts) {
    if (each.view->type != proto::I64)
      fail("counts must be i64, not ",
           proto::ElementType_Name(each.view->type));
    parts.push_back(viewOperand(each, device).flatten());
  }
  std::vector<int64_t> all = readCounts(at::cat(parts));
  std::vector<std::vector<int64_t>> numbers;
  for (auto next = all.begin(); const Operand &each : counts) {
    numbers.emplace_back(next, next + each.view->elements);
    next += each.view->elements;
  }
  return numbers;
}

void TorchBackend::enter(int64_t bytes,
                         const std::function<void(std::byte *)> &body) {
  // The program already holds the gradients and the casts.
  c10::AutoGradMode noGrad(false);
  c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  c10::DeviceGuard onDevice(device);
  // A function may call back, and so run another.
  auto outer = std::exchange(structures, {});
  auto restore = c10::make_scope_exit([&] { structures = std::move(outer); });
  lendArena(bytes, body);
}

} // namespace dsx
