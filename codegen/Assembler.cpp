// The bookkeeping behind a function's instructions.

#include "codegen/Assembler.h"

using namespace mlir;

namespace dsx {
namespace {

/// A tensor's element type has been verified.
proto::ElementType elementCode(Type type) {
  return encodeElement(type).value_or(proto::F32);
}

} // namespace

void Assembler::setOrigin(Location location, std::optional<int32_t> when) {
  source = describe(location);
  module = Origin(location).module;
  this->when = when;
}

proto::Instruction &Assembler::add(ArrayRef<Strided> inputs,
                                   ArrayRef<Strided> outputs) {
  proto::Instruction &instruction = *function.add_instructions();
  instruction.set_source(source);
  instruction.set_module(module);
  if (when)
    instruction.set_when(*when);
  for (const Strided &view : inputs) {
    instruction.add_inputs(static_cast<int32_t>(views.size()));
    views.emplace_back(view, false);
  }
  for (const Strided &view : outputs) {
    instruction.add_outputs(static_cast<int32_t>(views.size()));
    views.emplace_back(view, true);
  }
  return instruction;
}

int32_t Assembler::getCondition(proto::Condition::Kind kind, int32_t bucket) {
  auto [entry, first] =
      conditions.try_emplace({kind, bucket}, function.conditions_size());
  if (first) {
    proto::Condition &condition = *function.add_conditions();
    condition.set_kind(kind);
    condition.set_bucket(bucket);
  }
  return entry->second;
}

int32_t Assembler::addBuffer(const Storage &storage,
                             const ActivationBytes &activationBufferBytes,
                             SizeTable &sizes) {
  int32_t index = function.buffers_size();
  if (!storage.role) {
    proto::Buffer &buffer = *function.add_buffers();
    if (storage.literal)
      buffer.set_literal(
          encodeLiteral(storage.literal, storage.type.getElementType()));
    else
      buffer.set_bytes(sizes.add(storage.type.getBytes()));
    return index;
  }
  auto [entry, first] =
      bound.try_emplace({*storage.role, storage.index}, index);
  if (!first)
    return entry->second;
  function.add_buffers()->set_binding(function.bindings_size());
  proto::Binding &binding = *function.add_bindings();
  binding.set_role(*storage.role);
  binding.set_index(static_cast<int32_t>(storage.index));
  binding.set_offloaded(storage.offloaded);
  if (storage.role == proto::Binding::ACTIVATIONS) {
    binding.set_type(proto::U8);
    Size bytes = activationBufferBytes.at(storage.index);
    binding.add_sizes(sizes.add(bytes));
    binding.set_measured(bytes.findMeasured().has_value());
    return index;
  }
  binding.set_type(elementCode(storage.type.getElementType()));
  for (Size size : storage.type.getShape())
    binding.add_sizes(sizes.add(size));
  return index;
}

void Assembler::finish(std::deque<Storage> &storages,
                       const ActivationBytes &activationBufferBytes,
                       SizeTable &sizes) {
  stageOffloaded(function, views, storages);
  DenseMap<size_t, int32_t> buffers;
  // Equal views become one, which is how the runtime knows work is in place.
  std::map<std::string, int32_t> distinct;
  std::vector<int32_t> numbers;
  for (const auto &[strided, written] : views) {
    const Storage &storage = storages[strided.buffer];
    auto [buffer, first] = buffers.try_emplace(strided.buffer);
    if (first)
      buffer->second = addBuffer(storage, activationBufferBytes, sizes);
    if (written && storage.role)
      function.mutable_bindings(function.buffers(buffer->second).binding())
          ->set_written(true);

    proto::View view;
    view.set_buffer(buffer->second);
    view.set_type(elementCode(strided.element));
    view.set_offset(sizes.add(storage.offset + strided.offset));
    for (auto [size, stride] : llvm::zip(strided.sizes, strided.strides)) {
      view.add_sizes(sizes.add(size));
      view.add_strides(sizes.add(stride));
    }
    auto [number, unseen] =
        distinct.try_emplace(view.SerializeAsString(), function.views_size());
    if (unseen)
      *function.add_views() = std::move(view);
    numbers.push_back(number->second);
  }
  for (proto::Instruction &instruction : *function.mutable_instructions())
    for (auto *list :
         {instruction.mutable_inputs(), instruction.mutable_outputs()})
      for (int32_t &view : *list)
        view = numbers[view];
}

} // namespace dsx
