// Exposes the runtime to Python as dsx._runtime.

#include "frontend/binding/Binding.h"
#include "options/Checks.h"
#include "options/Effects.h"
#include "options/Fields.h"
#include "runtime/cpu/Arena.h"
#include "runtime/cpu/CpuBackend.h"
#include "runtime/cpu/MappedTensor.h"
#include "runtime/cpu/OffloadFile.h"
#include "runtime/executor/Exchange.h"
#include "runtime/executor/ScheduleExecutor.h"
#include "runtime/libtorch/DeviceTimer.h"
#include "runtime/libtorch/Scan.h"
#include "runtime/libtorch/StagedTransport.h"
#include "runtime/libtorch/Tensors.h"
#include "runtime/program/Error.h"
#include "runtime/program/Json.h"
#include "runtime/program/MemoryUsage.h"
#include "runtime/program/ModuleUsage.h"
#include "runtime/program/Names.h"
#include "runtime/program/Sizes.h"
#include "runtime/program/Streams.h"
#include "runtime/program/Units.h"
#include "runtime/transport/GlooLink.h"
#include "runtime/transport/HostTransport.h"
#include "runtime/transport/SharedLink.h"
#include "runtime/transport/TreeLink.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace py = pybind11;
using namespace dsx;
using namespace py::literals;

namespace {

/// Runs a function. While a profiler is on, that is a range "dsx::forward" and
/// so on, with a range "module: action" inside it for each instruction. The
/// ranges are those of torch.profiler.record_function, so the profiler also
/// links them to the kernels that they start on a GPU.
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

using Excuse = std::function<bool(int)>;
using Symbols = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;
using CallBack = std::function<void(std::string, int, Tensors, Tensors)>;

void translateErrors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error &error) {
    // A message may quote damaged bytes, or be cut inside a character.
    py::object text =
        py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(py::module_::import("dsx.errors").attr("Error"), text);
  }
}

void runCollective(Mesh &mesh, const std::string &kindName, int axis,
                   const std::optional<at::Tensor> &input,
                   const at::Tensor &output, const std::string &label,
                   bool blocking) {
  proto::Collective::Kind kind{};
  if (!proto::Collective::Kind_Parse(kindName, &kind) || isExchange(kind))
    fail("there is no collective named ", kindName);
  int64_t ranks = mesh.getAxis(axis).getRanks();
  bool gathers = kind == proto::Collective::ALL_GATHER;
  bool scatters = kind == proto::Collective::REDUCE_SCATTER;
  if (output.is_cpu() != mesh.getAxis(axis).isOnHost())
    fail("the transport for ", label, " cannot reach ", output.device());
  BoundTensor to = bindTensor(output, output.device());
  BoundTensor from = input ? bindTensor(*input, output.device()) : to;
  int64_t whole = to.elements * (scatters ? ranks : 1);
  bool inPlace = gathers && !input;
  if (from.type != to.type || (gathers && whole % ranks != 0) ||
      (!inPlace && from.elements * (gathers ? ranks : 1) != whole))
    fail("the tensors of ", label, " do not fit ", ranks, " ranks");
  mesh.run(axis,
           {kind, to.type, inPlace ? nullptr : from.data, to.data, whole,
            concat(nameCollective(kind), " of ", label)},
           blocking);
}

std::span<std::byte> bindMessage(Mesh &mesh, const at::Tensor &tensor) {
  if (tensor.is_cpu() != mesh.getAxis(kPipelineAxis).isOnHost())
    fail("the pipeline's transport cannot reach ", tensor.device());
  return {bindTensor(tensor, tensor.device()).data, tensor.nbytes()};
}

Transport::Ticket startMessages(Mesh &mesh, bool sends,
                                const std::vector<int> &peers,
                                const Tensors &tensors, std::string label) {
  std::vector<Message> messages;
  for (const at::Tensor &tensor : tensors)
    for (int peer : peers)
      messages.push_back({sends ? Message::Kind::Send : Message::Kind::Receive,
                          peer, bindMessage(mesh, tensor).data(),
                          static_cast<int64_t>(tensor.nbytes())});
  return mesh.startMessages(kPipelineAxis, std::move(messages),
                            std::move(label));
}

void runOwnSchedule(
    TorchExecutable &schedules, int place, const std::string &part,
    const std::vector<TorchExecutable *> &executables, Mesh &mesh,
    const std::function<void(int, std::string)> &call,
    const std::function<Tensors(int, std::string)> &bindMessages,
    const std::function<void(int, std::string, int)> &release) {
  std::vector<const proto::Program *> programs;
  programs.reserve(executables.size());
  for (TorchExecutable *executable : executables)
    programs.push_back(&executable->getProgram());
  ScheduleHooks hooks{[&](int batch, const proto::Function &function) {
                        call(batch, function.name());
                      },
                      [&](int batch, const proto::Function &function) {
                        std::vector<ScheduleHooks::Bytes> messages;
                        for (const at::Tensor &tensor :
                             bindMessages(batch, function.name()))
                          messages.push_back(bindMessage(mesh, tensor));
                        return messages;
                      },
                      [&](int batch, proto::Binding::Role role, int index) {
                        release(batch, proto::Binding::Role_Name(role), index);
                      }};
  runSchedule(schedules.getProgram().interface().schedules().at(place),
              part == "forwards"    ? SchedulePart::Forwards
              : part == "backwards" ? SchedulePart::Backwards
                                    : SchedulePart::All,
              programs, mesh, hooks);
}

void bindClock(py::module_ &module) {
  py::classh<WaitClock::Mark> mark(module, "Mark");
  py::classh<WaitClock>(module, "WaitClock")
      .def(py::init())
      .def(
          "follow",
          [](WaitClock &self, at::Device device) {
            self.setTimer(makeDeviceTimer(device));
          },
          WithoutGil())
      .def("mark", &WaitClock::mark, WithoutGil())
      .def(
          "read",
          [](WaitClock &self, const WaitClock::Mark &mark, bool blocks) {
            auto found = self.read(mark, blocks);
            return found ? std::optional(std::pair(found->elapsed.count(),
                                                   found->waited.count()))
                         : std::nullopt;
          },
          WithoutGil());
}

void bindTransports(py::module_ &module) {
  py::classh<SharedSegment>(module, "SharedSegment")
      .def_static("create",
                  [](int ranks) {
                    return SharedSegment::create(getSharedLinkBytes(ranks));
                  })
      .def_static("open",
                  [](const std::string &address, int ranks) {
                    return SharedSegment::open(address,
                                               getSharedLinkBytes(ranks));
                  })
      .def_property_readonly("address", &SharedSegment::getAddress);

  py::class_<Transport, std::shared_ptr<Transport>>(module, "Transport")
      .def_static(
          "shared",
          [](std::unique_ptr<SharedSegment> segment, int rank,
             std::vector<int> members, Excuse isExcused, bool worker,
             bool spin) -> std::shared_ptr<Transport> {
            auto link = makeSharedLink(std::move(segment), rank,
                                       static_cast<int>(members.size()), spin);
            return std::make_shared<HostTransport>(
                std::move(link),
                Group{rank, std::move(members), std::move(isExcused)}, worker);
          },
          "segment"_a, "rank"_a, "members"_a, "is_excused"_a, "worker"_a,
          "spin"_a)
      .def_static("gloo",
                  [](c10::intrusive_ptr<c10d::Backend> group,
                     std::vector<int> members,
                     Excuse isExcused) -> std::shared_ptr<Transport> {
                    Group ranks{group->getRank(), std::move(members),
                                std::move(isExcused)};
                    return std::make_shared<HostTransport>(
                        makeGlooLink(std::move(group)), std::move(ranks),
                        /*worker=*/true);
                  })
      .def_static(
          "tree",
          [](const TreeEdges &edges, int rank, std::vector<int> members,
             Excuse isExcused, decltype(WaitLog::announce) announce,
             decltype(WaitLog::trace) trace) -> std::shared_ptr<Transport> {
            auto link =
                makeTreeLink(rank, static_cast<int>(members.size()), edges);
            return std::make_shared<HostTransport>(
                std::move(link),
                Group{rank, std::move(members), std::move(isExcused)},
                /*worker=*/true,
                WaitLog{std::move(announce), std::move(trace)});
          })
      .def_static("staged", makeStagedTransport)
      .def_property_readonly("broken", &Transport::isBroken);

  module.def("list_tree_neighbours", listTreeNeighbours);
  module.attr("MOST_MESHED") = kMostMeshed;
  module.def("find_store_interval", [](double timeout) {
    return findStoreInterval(Seconds(timeout)).count();
  });

  py::class_<Handshake>(module, "Handshake")
      .def_readonly("model", &Handshake::model)
      .def_readonly("hash", &Handshake::hash)
      .def_readonly("terms", &Handshake::terms);
  py::enum_<Ruling>(module, "Ruling")
      .value("GRANTED", Ruling::Granted)
      .value("WAITS", Ruling::Waits)
      .value("REFUSED", Ruling::Refused);

  py::class_<Mesh>(module, "Mesh")
      .def(py::init(
          [](std::shared_ptr<Transport> world, int model, double timeout) {
            return Mesh(std::move(world), model, Seconds(timeout));
          }))
      .def("set_world", &Mesh::setWorld)
      .def("set_peers", &Mesh::setPeers)
      .def("start_messages", startMessages, WithoutGil())
      .def("wait", &Mesh::wait, WithoutGil())
      .def("abort", &Mesh::abort, WithoutGil())
      .def("set_axes", &Mesh::setAxes)
      .def("set_mediator", &Mesh::setMediator)
      .def("set_clock", &Mesh::setClock)
      .def(
          "set_timeout",
          [](Mesh &self, double timeout) { self.setTimeout(Seconds(timeout)); })
      .def("agree", &Mesh::agree, WithoutGil())
      .def("propose", &Mesh::propose, WithoutGil())
      .def("report_failure", &Mesh::reportFailure, WithoutGil())
      .def("collective", runCollective, WithoutGil())
      .def_property_readonly("bytes_sent", &Mesh::getBytesSent);
}

/// Returns the measured sizes, and the activation buffers that the function
/// allocated.
std::pair<Symbols, std::map<int, at::Tensor>>
runFunction(TorchExecutable &executable, const std::string &name,
            Symbols symbols,
            const std::vector<std::optional<at::Tensor>> &tensors,
            std::vector<bool> conditions, uint64_t seed, Mesh *mesh,
            Symbols measured, const CallBack &callBack) {
  Call call{std::move(symbols), {}, std::move(conditions), seed, mesh,
            std::move(measured)};
  auto view = [&](std::span<const Operand> operands) {
    Tensors views;
    for (const Operand &operand : operands)
      views.push_back(viewOperand(operand, executable.device));
    return views;
  };
  if (callBack)
    call.callBack = [&](const proto::CallBack &what,
                        std::span<const Operand> inputs,
                        std::span<const Operand> outputs) {
      callBack(proto::CallBack::Kind_Name(what.kind()), what.index(),
               view(inputs), view(outputs));
    };
  call.bindings.reserve(tensors.size());
  for (const std::optional<at::Tensor> &tensor : tensors)
    call.bindings.push_back(
        tensor ? std::optional(bindTensor(*tensor, executable.device))
               : std::nullopt);
  Outcome outcome = runProfiled(executable, name, call);
  std::map<int, at::Tensor> activationBuffers;
  for (const auto &[binding, activationBuffer] : outcome.activationBuffers)
    activationBuffers[binding] = at::from_blob(
        activationBuffer.memory.get(), {activationBuffer.bytes},
        [owner = activationBuffer.memory](void *) {},
        at::device(executable.device).dtype(at::kByte), executable.device);
  return {std::move(outcome.measured), std::move(activationBuffers)};
}

py::list listCollectives(TorchExecutable &executable, const std::string &name,
                         const Symbols &symbols) {
  const proto::Function &function = executable.getFunction(name);
  std::shared_ptr<const Plan> plan = executable.getPlan(name, symbols);
  py::list rows;
  for (const auto &[index, transfer] : plan->transfers) {
    const proto::Instruction &instruction = function.instructions(index);
    rows.append(py::make_tuple(
        transfer.label, instruction.collective().axis(),
        transfer.elements * getElementBytes(transfer.type),
        instruction.has_when() ? std::optional(instruction.when())
                               : std::nullopt,
        instruction.source()));
  }
  return rows;
}

py::list findMemoryUsage(TorchExecutable &executable, const Symbols &symbols,
                         bool accumulates) {
  py::list rows;
  for (MemoryUsage memory :
       countMemoryUsage(executable.getProgram(), symbols, accumulates))
    rows.append(py::make_tuple(memory.state, memory.saved, memory.temporaries,
                               memory.passing));
  return rows;
}

/// All views of each tensor's storage follow, since they refer to it.
void swapMemory(const at::Tensor &first, const at::Tensor &second) {
  const c10::Storage &one = first.storage(), &other = second.storage();
  if (one.nbytes() != other.nbytes() || one.device() != other.device())
    fail("only storages of one size and device can swap their memory");
  one.set_data_ptr_noswap(other.set_data_ptr(one.set_data_ptr({})));
}

void bindMemory(py::module_ &module) {
  module.def("arena_bytes", [] { return Arena::getShared().getBytes(); });
  module.def("release_arena", [] { Arena::getShared().release(); });
  module.def("allocate", allocateTensor);
  module.def("swap_memory", swapMemory);
  py::class_<OffloadFile, std::shared_ptr<OffloadFile>>(module, "OffloadFile")
      .def(py::init<std::string>())
      .def("allocate", &OffloadFile::allocate)
      .def_static("release_pages", OffloadFile::releasePages);
}

void bindOptions(py::module_ &module) {
  py::list declared;
  for (const Field *field : listFields())
    declared.append(py::make_tuple(
        field->name(), field->type_name(), field->is_repeated(),
        field->has_default_value() ? std::optional(printField({}, field))
                                   : std::nullopt,
        getAbout(field).has_help() ? describeField(field) : "",
        getAbout(field).page(), listChoices(field), getAbout(field).keyword()));
  module.attr("declared_options") = declared;
  module.attr("bucket_bytes") = findMostBucketBytes(1);
  py::class_<proto::Options>(module, "Options")
      .def(py::init(&parseOptionsJson))
      .def("find_error", findOptionsError)
      .def("shares_size_hints", sharesSizeHints)
      .def("shares_memory_plan", sharesMemoryPlan)
      .def("print_used", [](proto::Options options) {
        dropUnused(options);
        return printOptionsJson(options);
      });
  module.def("parse_bytes", parseByteSize);
  module.def("format_bytes", [](double bytes) { return formatBytes(bytes); });
}

void bindExecutable(py::module_ &module) {
  py::class_<TorchExecutable>(module, "Executable")
      .def(py::init([](const py::bytes &file) {
        return std::make_unique<TorchExecutable>(file, at::kCPU,
                                                 makeCpuBackend);
      }))
      .def("describe",
           [](TorchExecutable &self) {
             return describeProgram(self.getProgram());
           })
      .def("shapes",
           [](TorchExecutable &self, const std::string &name,
              const Symbols &symbols) {
             std::shared_ptr<const Plan> plan = self.getPlan(name, symbols);
             std::vector<std::vector<int64_t>> shapes;
             for (const PlannedBinding &binding : plan->bindings)
               shapes.push_back(binding.sizes);
             return shapes;
           })
      .def("arena_bytes",
           [](TorchExecutable &self, const std::string &name,
              const Symbols &symbols) {
             return self.getPlan(name, symbols)->arenaBytes;
           })
      .def("memory_usage", findMemoryUsage)
      .def("recomputed_flops",
           [](TorchExecutable &self, const Symbols &symbols) {
             return countRecomputedFlops(self.getProgram(), symbols);
           })
      .def("forward_flops",
           [](TorchExecutable &self, const Symbols &symbols) {
             return countForwardFlops(self.getProgram(), symbols);
           })
      .def("signature", &TorchExecutable::getSignature)
      .def("usage",
           [](TorchExecutable &self, const Symbols &symbols) {
             return tabulateModuleUsage({self.getProgram(), symbols});
           })
      .def("collectives", listCollectives)
      .def("count_replayed", &TorchExecutable::countReplayed)
      .def("set_rank", &TorchExecutable::setRank)
      .def("run_schedule", runOwnSchedule, WithoutGil())
      .def("run", runFunction, WithoutGil(), "name"_a, "symbols"_a, "tensors"_a,
           "conditions"_a, "seed"_a, "mesh"_a, "measured"_a = Symbols(),
           "call_back"_a = py::none());
}

} // namespace

PYBIND11_MODULE(_runtime, module) {
  py::register_local_exception_translator(translateErrors);
  module.def("find_stream", [](std::string_view axis) {
    return static_cast<int>(findStream(axis));
  });
  module.def("scan", computeScan, WithoutGil());
  module.def("scan_grad", computeScanGrad, WithoutGil());
  bindOptions(module);
  bindCalls(module);
  bindMemory(module);
  bindClock(module);
  bindTransports(module);
  bindExecutable(module);
#ifdef DSX_HAS_CUDA
  bindCuda(module);
#endif
}
