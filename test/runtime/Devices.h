// Lets one test run on the CPU and on the doubles of a GPU.

#pragma once

#include "runtime/libtorch/Tensors.h"
#include "test/runtime/ProgramBuilder.h"

#include <ATen/TensorOperators.h>

namespace dsx {

/// "cpu", and "cuda" if that back end is built.
std::vector<std::string> listBackends();
/// Of these, "nccl" and "staged" join GPUs.
std::vector<std::string> listTransports();

/// Rank r's device under a back end or a transport.
c10::Device getDevice(const std::string &kind, int rank = 0);

/// An undefined tensor leaves its binding absent. Tensors that are elsewhere
/// are copied to `device`, and back.
void runOn(c10::Device device, const ProgramBuilder &builder,
           const std::vector<at::Tensor> &tensors, Call call = {});

/// Calls `body` for each rank, on a thread of its own.
void onRanks(
    const std::string &transport, int ranks,
    const std::function<void(const std::shared_ptr<Transport> &, int)> &body,
    const std::function<bool(int)> &isExcused = nullptr);

/// The same with a mesh, whose one axis is all ranks.
void onMeshes(const std::string &transport, int ranks,
              const std::function<void(Mesh &, int)> &body);

/// Its parameter names a back end or a transport. It fails if the doubles have
/// seen a race or a misuse.
class DeviceTest : public testing::TestWithParam<std::string> {
public:
  static std::string getName(const testing::TestParamInfo<std::string> &info) {
    return info.param;
  }

protected:
  void TearDown() override;

  static void run(const ProgramBuilder &builder,
                  const std::vector<at::Tensor> &tensors, Call call = {}) {
    runOn(getDevice(GetParam()), builder, tensors, std::move(call));
  }
  static bool isOnHost() { return getDevice(GetParam()).is_cpu(); }
};

} // namespace dsx
