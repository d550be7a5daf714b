// The parts of a back end that are the CPU's own: its kernels, arena and moves.

#include "runtime/cpu/CpuBackend.h"

#include "runtime/cpu/Arena.h"
#include "runtime/cpu/HostActions.h"
#include "runtime/cpu/HostCode.h"
#include "runtime/cpu/OffloadFile.h"
#include "runtime/libtorch/TorchBackend.h"

#include <future>

namespace dsx {
namespace {

class CpuBackend final : public TorchBackend {
public:
  explicit CpuBackend(const proto::Program &program)
      : TorchBackend(at::kCPU, getMatmulType), code(program) {}

  std::function<void()> startMove(std::byte *to, const std::byte *from,
                                  int64_t bytes) override {
    return [done = std::async(std::launch::async, OffloadFile::copy, to, from,
                              bytes)
                       .share()] { done.get(); };
  }

private:
  Action prepareLaunch(const proto::Launch &launch) override {
    return code.prepare(launch);
  }

  void multiply(Matmul matmul) override { multiplyOnHost(std::move(matmul)); }

  void attend(const Attention &attention) override {
    runHostAttention(attention);
  }

  void lendArena(int64_t bytes,
                 const std::function<void(std::byte *)> &body) override {
    Arena::getShared().lend(bytes, body);
  }

  HostCode code;
};

} // namespace

std::unique_ptr<Backend> makeCpuBackend(const proto::Program &program) {
  return std::make_unique<CpuBackend>(program);
}

} // namespace dsx
