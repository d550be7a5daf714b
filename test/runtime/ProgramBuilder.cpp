// Implements the builder of test programs.

#include "test/runtime/ProgramBuilder.h"

#include <fstream>

namespace dsx {

ProgramBuilder::ProgramBuilder() { program.add_functions()->set_name("f"); }

int ProgramBuilder::constant(int64_t value) {
  program.add_sizes()->set_lhs(value);
  return program.sizes_size() - 1;
}

int ProgramBuilder::symbol() {
  int size = constant(program.symbols());
  program.mutable_sizes(size)->set_kind(proto::Size::SYMBOL);
  program.set_symbols(program.symbols() + 1);
  return size;
}

int ProgramBuilder::bind(const Shape &shape, proto::ElementType type) {
  proto::Function &function = getFunction();
  function.add_buffers()->set_binding(function.bindings_size());
  proto::Binding &binding = *function.add_bindings();
  binding.set_index(function.bindings_size() - 1);
  binding.set_type(type);
  binding.set_written(true);
  for (int64_t size : shape)
    binding.add_sizes(constant(size));
  return view(function.buffers_size() - 1, shape, {}, 0, type);
}

int ProgramBuilder::scratch(const Shape &shape) {
  int64_t bytes = sizeof(float);
  for (int64_t size : shape)
    bytes *= size;
  getFunction().add_buffers()->set_bytes(constant(bytes));
  return view(getFunction().buffers_size() - 1, shape);
}

int ProgramBuilder::view(int buffer, const Shape &shape, Shape strides,
                         int64_t offset, proto::ElementType type) {
  if (strides.empty()) {
    strides.assign(shape.size(), 1);
    for (size_t dim = shape.size(); dim-- > 1;)
      strides[dim - 1] = strides[dim] * shape[dim];
  }
  proto::View &view = *getFunction().add_views();
  view.set_buffer(buffer);
  view.set_type(type);
  view.set_offset(constant(offset));
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    view.add_sizes(constant(shape[dim]));
    view.add_strides(constant(strides[dim]));
  }
  return getFunction().views_size() - 1;
}

int ProgramBuilder::condition(proto::Condition::Kind kind) {
  getFunction().add_conditions()->set_kind(kind);
  return getFunction().conditions_size() - 1;
}

proto::Instruction &ProgramBuilder::add(const std::vector<int> &inputs,
                                        const std::vector<int> &outputs) {
  proto::Instruction &instruction = *getFunction().add_instructions();
  instruction.mutable_inputs()->Add(inputs.begin(), inputs.end());
  instruction.mutable_outputs()->Add(outputs.begin(), outputs.end());
  instruction.set_source("model.py:7");
  return instruction;
}

int ProgramBuilder::start(proto::Collective::Kind kind,
                          const std::vector<int> &inputs, int output) {
  if (program.interface().mesh().empty()) {
    proto::MeshAxis &axis = *program.mutable_interface()->add_mesh();
    axis.set_name("dp");
    axis.set_ranks(2);
  }
  proto::Collective &collective = *add(inputs, {output}).mutable_collective();
  collective.set_kind(kind);
  collective.set_label("bucket0");
  return getFunction().instructions_size() - 1;
}

proto::Instruction &ProgramBuilder::wait(int instruction) {
  proto::Instruction &wait = add({}, {});
  wait.mutable_wait()->set_instruction(instruction);
  return wait;
}

void ProgramBuilder::addKernels(bool forGpu) {
  std::ifstream file(forGpu ? DSX_TEST_PTX : DSX_TEST_KERNELS,
                     std::ios::binary);
  *(forGpu ? program.mutable_ptx() : program.mutable_host_code()) =
      concat(file.rdbuf());
  program.set_chip(forGpu ? "sm_80" : "");
}

proto::Launch &ProgramBuilder::launchCount(int values, int workers,
                                           int64_t work) {
  proto::Launch &launch = *add({}, {values, workers}).mutable_launch();
  launch.set_symbol("count");
  launch.add_scalars(symbol());
  launch.set_work(constant(work));
  launch.set_item_size(constant(1));
  launch.set_threads(1);
  return launch;
}

} // namespace dsx
