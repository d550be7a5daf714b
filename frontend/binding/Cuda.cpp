// Exposes the CUDA back end and the NCCL transport.

#include "frontend/binding/Binding.h"
#include "runtime/cuda/CudaBackend.h"
#include "runtime/cuda/NcclTransport.h"
#include "runtime/cuda/PinnedMemory.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace py = pybind11;

namespace dsx {

void bindCuda(py::module_ &module) {
  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
      .def(py::init<c10::Device, std::string>())
      .def_property_readonly("chip", &Gpu::getChip)
      .def_property_readonly("identity", &Gpu::getIdentity)
      .def_property_readonly("arena_bytes", &Gpu::getArenaBytes)
      .def("release_arena", &Gpu::releaseArena)
      .def("allocate_pinned", allocatePinned)
      .def("load", [](const std::shared_ptr<Gpu> &gpu, const py::bytes &file) {
        return std::make_unique<TorchExecutable>(
            file, gpu->device, [&](const proto::Program &program) {
              return makeCudaBackend(program, gpu);
            });
      });

  py::class_<Lane, std::shared_ptr<Lane>>(module, "Lane")
      .def(py::init<std::shared_ptr<Gpu>, std::string>())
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
      .def("close", &NcclTransport::close, WithoutGil());
}

} // namespace dsx
