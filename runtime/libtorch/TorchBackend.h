// The part of a back end that is the same for all of PyTorch's devices.

#pragma once

#include "runtime/libtorch/Actions.h"
#include "runtime/libtorch/Attention.h"

namespace dsx {

class TorchBackend : public Backend {
public:
  Action prepare(const proto::Instruction &instruction) final;
  std::byte *keep(std::string_view bytes) final;
  std::shared_ptr<std::byte> allocate(int64_t bytes) final;
  void copy(std::byte *to, const std::byte *from, int64_t bytes) final;
  std::vector<std::vector<int64_t>> read(std::span<const Operand> counts) final;
  void enter(int64_t bytes, const std::function<void(std::byte *)> &body) final;

protected:
  TorchBackend(c10::Device device, MatmulType matmulType)
      : device(device), matmulType(matmulType) {}

  virtual Action prepareLaunch(const proto::Launch &launch) = 0;
  virtual void multiply(Matmul matmul) = 0;
  virtual void runExperts(const TensorTask &task);
  /// An AttentionKernel. No operand is empty.
  virtual void attend(const Attention &attention) = 0;
  /// The result computes the bands of `mask`, for any attention of a function's
  /// run that has this structure. It adds to the gradients of keys and values.
  virtual AttentionKernel planBands(std::shared_ptr<const BandedMask> mask);
  virtual void lendArena(int64_t bytes,
                         const std::function<void(std::byte *)> &body) = 0;

private:
  void runAttention(const TensorTask &task);
  TensorAction prepareOnTensors(const proto::Instruction &instruction);

  c10::Device device;
  MatmulType matmulType;
  std::vector<at::Tensor> literals;
};

} // namespace dsx
