// Exposes the CUDA back end and the NCCL transport.

#include "frontend/binding/Binding.h"
#include "runtime/cuda/CudaBackend.h"
#include "runtime/cuda/NcclTransport.h"
#include "runtime/cuda/PinnedMemory.h"

#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <bit>

namespace py = pybind11;

namespace dsx {

/// `record` turns work into an object that owns a graph, and the graph's
/// handle.
static Recorder makeGraphRecorder(const std::shared_ptr<Gpu> &gpu,
                                  std::function<py::tuple(Replayable)> record) {
  return [gpu, record = std::move(record)](Replayable work) -> Replayable {
    py::gil_scoped_acquire withGil;
    std::shared_ptr<py::tuple> owner(new py::tuple(record(std::move(work))),
                                     [](py::tuple *recording) {
                                       py::gil_scoped_acquire again;
                                       delete recording;
                                     });
    auto graph = std::bit_cast<CUgraphExec>((*owner)[1].cast<uintptr_t>());
    return [gpu, owner, graph] {
      gpu->driver.check(
          gpu->driver.cuGraphLaunch(graph, gpu->getCurrentStream()),
          "launch a CUDA graph");
    };
  };
}

void bindCuda(py::module_ &module) {
  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
      .def(py::init<c10::Device, std::string>())
      .def_property_readonly("chip", &Gpu::getChip)
      .def_property_readonly("identity", &Gpu::getIdentity)
      .def_property_readonly("arena_bytes", &Gpu::getArenaBytes)
      .def("release_arena", &Gpu::releaseArena)
      .def("return_outgrown", &Gpu::returnOutgrown, WithoutGil())
      .def("allocate_pinned", allocatePinned)
      .def("create_stream",
           [](const Gpu &gpu) {
             return reinterpret_cast<uintptr_t>(gpu.createStream());
           })
      .def("replay_graphs",
           [](const std::shared_ptr<Gpu> &gpu, TorchExecutable &executable,
              std::function<py::tuple(Replayable)> record) {
             executable.setRecorder(makeGraphRecorder(gpu, std::move(record)));
           })
      .def("load", [](const std::shared_ptr<Gpu> &gpu, const py::bytes &file) {
        return std::make_unique<TorchExecutable>(
            file, gpu->device, [&](const proto::Program &program) {
              return makeCudaBackend(program, gpu);
            });
      });

  py::class_<Lane, std::shared_ptr<Lane>>(module, "Lane")
      .def(py::init<std::shared_ptr<Gpu>, std::string, const Lane *>(),
           py::arg("gpu"), py::arg("nccl_library"),
           py::arg("sibling") = nullptr)
      .def_property_readonly(
          "broken", [](Lane &lane) { return lane.findFailure().has_value(); });

  // Nobody is excused: ranks that compile are waited for at the handshake, and
  // the watchdog must never need the GIL.
  py::class_<NcclTransport, Transport, std::shared_ptr<NcclTransport>>(
      module, "NcclTransport")
      .def(py::init([](std::shared_ptr<Lane> lane, int rank,
                       std::vector<int> members,
                       c10::intrusive_ptr<c10d::Store> store, double timeout) {
        py::gil_scoped_release withoutGil;
        return std::make_shared<NcclTransport>(
            std::move(lane), Group{rank, std::move(members), nullptr},
            std::move(store), Seconds(timeout));
      }))
      .def("abort", &NcclTransport::abort, WithoutGil())
      .def("close", &NcclTransport::close, WithoutGil());
}

} // namespace dsx
