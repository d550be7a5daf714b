// Makes the back ends and the transports, with or without CUDA in the build.

#include "test/runtime/Devices.h"

#include "runtime/cpu/CpuBackend.h"
#include "runtime/libtorch/StagedTransport.h"
#include "runtime/transport/HostTransport.h"
#include "runtime/transport/SharedLink.h"
#include "test/runtime/LoopbackGroup.h"

#ifdef DSX_HAS_CUDA
#include "runtime/cuda/CudaBackend.h"
#include "test/gpu/doubles/Controls.h"
#include "test/runtime/Gpus.h"
#endif

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <numeric>
#include <thread>

namespace dsx {

#ifdef DSX_HAS_CUDA
std::vector<std::string> listBackends() { return {"cpu", "cuda"}; }
std::vector<std::string> listTransports() {
  return {"shm", "shm_worker", "gloo", "nccl", "staged"};
}
void DeviceTest::TearDown() { EXPECT_STREQ(dsxTakeGpuFault(), ""); }
#else
std::vector<std::string> listBackends() { return {"cpu"}; }
std::vector<std::string> listTransports() {
  return {"shm", "shm_worker", "gloo"};
}
void DeviceTest::TearDown() {}
#endif

c10::Device getDevice(const std::string &kind, int rank) {
  bool onGpu = kind == "cuda" || kind == "nccl" || kind == "staged";
  return onGpu ? c10::Device(at::kPrivateUse1,
                             static_cast<c10::DeviceIndex>(rank))
               : at::kCPU;
}

void runOn(c10::Device device, const ProgramBuilder &builder,
           const std::vector<at::Tensor> &tensors, Call call) {
  std::vector<at::Tensor> there;
  for (const at::Tensor &tensor : tensors) {
    there.push_back(tensor.defined() ? tensor.to(device) : tensor);
    call.bindings.push_back(
        tensor.defined() ? std::optional(bindTensor(there.back(), device))
                         : std::nullopt);
  }
  proto::Program message = builder.program;
  if (!device.is_cpu())
    message.set_chip("sm_80");
  Executable executable(std::move(message), [&](const proto::Program &program) {
#ifdef DSX_HAS_CUDA
    if (!device.is_cpu())
      return makeCudaBackend(program, openGpu(device.index()));
#endif
    return makeCpuBackend(program);
  });
  executable.run("f", call);
  // Before the executable's end, which waits for the whole GPU.
  for (size_t index = 0; index < tensors.size(); ++index)
    if (tensors[index].defined())
      tensors[index].copy_(there[index]);
}

void onRanks(
    const std::string &transport, int ranks,
    const std::function<void(const std::shared_ptr<Transport> &, int)> &body,
    const std::function<bool(int)> &isExcused) {
  // One mapping for all: ThreadSanitizer tells memory apart by its address.
  std::shared_ptr segment = SharedSegment::create(getSharedLinkBytes(ranks));
  std::vector<std::unique_ptr<Link>> links = makeLoopbackGlooLinks(ranks);
  c10::intrusive_ptr<c10d::Store> store =
      c10::make_intrusive<c10d::HashStore>();
  auto connect = [&](int rank) -> std::shared_ptr<Transport> {
    Group group{rank, std::vector<int>(ranks), isExcused};
    std::iota(group.members.begin(), group.members.end(), 0);
#ifdef DSX_HAS_CUDA
    if (transport == "nccl")
      return std::make_shared<NcclTransport>(openLane(rank), group, store,
                                             Seconds(30));
#endif
    if (transport != "gloo")
      links[rank] = makeSharedLink(segment, rank, ranks, transport == "shm");
    auto host = std::make_shared<HostTransport>(std::move(links[rank]), group,
                                                transport != "shm");
    return transport == "staged"
               ? makeStagedTransport(host, getDevice(transport, rank))
               : host;
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    threads.emplace_back([&, rank] { body(connect(rank), rank); });
}

void onMeshes(const std::string &transport, int ranks,
              const std::function<void(Mesh &, int)> &body) {
  std::vector<std::shared_ptr<Transport>> hosts(ranks);
  onRanks("shm", ranks,
          [&](const auto &host, int rank) { hosts[rank] = host; });
  onRanks(transport, ranks, [&](const auto &world, int rank) {
    Mesh mesh(world->isOnHost() ? world : hosts[rank], 1, Seconds(30));
    mesh.setWorld(world);
    mesh.setAxes({world});
    body(mesh, rank);
  });
}

} // namespace dsx
