// Calls any op through libtorch's dispatcher, guided by the op's schema.

#include "runtime/libtorch/Actions.h"

#include "runtime/libtorch/InPlace.h"
#include "runtime/program/Error.h"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

namespace dsx {
namespace {

using proto::Argument;

/// Values have no strides, so the `contiguous()` that PyTorch or the model puts
/// before a kernel is gone. Only ops that are known to do without it may.
bool honoursStrides(const c10::OperatorHandle &op) {
  static const std::set<std::string_view> kKnown{
      "aten::convolution", "aten::convolution_backward",
      "aten::gather",      "aten::index",
      "aten::index_put",   "aten::scatter",
      "aten::scatter_add", "aten::_scaled_mm"};
  const c10::FunctionSchema &schema = op.schema();
  bool isView = !schema.is_mutable() && schema.hasAnyAliasInfo();
  return isView || op.hasTag(at::Tag::pointwise) ||
         kKnown.contains(schema.name());
}

class Converter {
public:
  Converter(const TensorTask &task, bool strided)
      : sizes(task.sizes), device(task.device) {
    for (size_t index = 0; index < task.inputs.size(); ++index)
      inputs.push_back(strided ? task.getInput(index)
                               : task.getInput(index).contiguous());
    for (int index : task.instruction.dispatch().writes())
      inputs[index] = inputs[index].clone(at::MemoryFormat::Contiguous);
  }

  c10::IValue convert(const Argument &argument,
                      const c10::Argument &formal) const {
    c10::IValue value = convert(argument, formal.type(), formal.N());
    // A Scalar may hold a bool, which the schema's types do not allow for.
    bool isScalar =
        value.isBool() && c10::NumberType::get()->isSubtypeOf(*formal.type());
    // A boxed call trusts its stack, so a value of another kind must stop here.
    if (!isScalar && !value.type()->isSubtypeOf(*formal.type()))
      fail("argument `", formal.name(), "` must be ", formal.type()->str(),
           " but is ", value.type()->str());
    return value;
  }

  std::vector<at::Tensor> inputs;

private:
  c10::IValue convert(const Argument &argument, const c10::TypePtr &type,
                      std::optional<int32_t> length = std::nullopt) const {
    bool none = argument.value_case() == Argument::VALUE_NOT_SET;
    if (auto optional = type->cast<c10::OptionalType>())
      return none ? c10::IValue()
                  : convert(argument, optional->getElementType(), length);
    if (auto list = type->cast<c10::ListType>())
      return convertList(argument, list->getElementType(), length);

    c10::IValue value = read(argument);
    bool number = value.isInt() || value.isDouble() || value.isBool();
    switch (type->kind()) {
    case c10::TypeKind::TensorType:
      if (number)
        return at::native::wrapped_scalar_tensor(value.toScalar());
      return none ? at::Tensor() : value;
    case c10::TypeKind::NumberType:
      return value.isTensor() ? value.toTensor().item() : value;
    case c10::TypeKind::FloatType:
      return number ? value.toScalar().toDouble() : value;
    case c10::TypeKind::IntType:
      return value.isBool() ? value.toScalar().toLong() : value;
    case c10::TypeKind::BoolType:
      return number ? value.toScalar().toBool() : value;
    case c10::TypeKind::DeviceObjType:
      return value.isString() ? device : value;
    default:
      return value;
    }
  }

  c10::IValue convertList(const Argument &argument, const c10::TypePtr &element,
                          std::optional<int32_t> length) const {
    c10::impl::GenericList list(element);
    // One number stands for all of a list of fixed length, as in `stride=2`.
    if (!argument.has_list())
      list.resize(length.value_or(1), convert(argument, element));
    for (const Argument &item : argument.list().items())
      list.push_back(convert(item, element));
    return list;
  }

  c10::IValue read(const Argument &argument) const {
    switch (argument.value_case()) {
    case Argument::kBoolean:
      return argument.boolean();
    case Argument::kInteger:
      return argument.integer();
    case Argument::kReal:
      return argument.real();
    case Argument::kText:
      return argument.text();
    case Argument::kSymbolicSize:
      return sizes[argument.symbolic_size()];
    case Argument::kInput:
      return inputs[argument.input()];
    case Argument::kDtype:
      return toScalarType(argument.dtype());
    case Argument::kList:
      fail("a list was given for an argument that is not one");
    case Argument::VALUE_NOT_SET:
      break;
    }
    return {};
  }

  std::span<const int64_t> sizes;
  c10::Device device;
};

void flatten(const c10::IValue &value, std::vector<at::Tensor> &results) {
  if (value.isList()) {
    for (const c10::IValue &item : value.toListRef())
      flatten(item, results);
  } else if (value.isScalar()) {
    results.push_back(c10::scalar_to_tensor(value.toScalar()));
  } else {
    results.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  }
}

void seedGenerator(c10::Device device, uint64_t seed, int64_t stream) {
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  at::Generator generator = at::globalContext().defaultGenerator(device);
  std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed + (stream + 1) * kGolden);
}

void call(const c10::OperatorHandle &op, const TensorTask &task,
          MatmulType getMatmulType) {
  const proto::Dispatch &dispatch = task.instruction.dispatch();
  const std::vector<c10::Argument> &formals = op.schema().arguments();
  Converter converter(task, honoursStrides(op));
  bool widens = dispatch.op().starts_with("aten::convolution");
  if (widens)
    for (at::Tensor &input : converter.inputs)
      input = input.to(getMatmulType(input.scalar_type()));
  torch::jit::Stack stack;
  stack.reserve(formals.size());
  for (int index = 0; index < dispatch.arguments_size(); ++index)
    stack.push_back(
        converter.convert(dispatch.arguments(index), formals[index]));
  if (dispatch.has_stream())
    seedGenerator(task.device, task.seed, dispatch.stream());
  auto compute = [&] {
    op.callBoxed(stack);
    std::vector<at::Tensor> all;
    for (const c10::IValue &value : stack)
      flatten(value, all);
    return all;
  };
  // Any other op might keep what it allocates.
  bool lends = dispatch.op() == "aten::_scaled_mm" && task.outputs.size() == 1;
  std::vector<at::Tensor> results =
      lends ? computeInto(task.getOutput(0), compute) : compute();
  for (int index : dispatch.writes())
    results.push_back(converter.inputs[index]);
  for (int index = 0; index < dispatch.picks_size(); ++index) {
    if (dispatch.picks(index) >= std::ssize(results))
      fail("there is no result ", dispatch.picks(index));
    at::Tensor result = results[dispatch.picks(index)];
    if (widens && result.defined())
      result = result.to(toScalarType(task.outputs[index].view->type));
    task.store(index, result);
  }
}

} // namespace

TensorAction prepareDispatch(const proto::Dispatch &dispatch,
                             MatmulType getMatmulType) {
  const std::string &name = dispatch.op();
  size_t dot = name.find('.');
  auto op = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot),
       dot == std::string::npos ? "" : name.substr(dot + 1)});
  if (!op)
    fail("PyTorch has no op ", name, "; import the module that registers it");
  if (std::ssize(op->schema().arguments()) != dispatch.arguments_size())
    fail(op->schema(), " was given ", dispatch.arguments_size(), " arguments");
  return [op = *op, &name, getMatmulType](const TensorTask &task) {
    try {
      call(op, task, getMatmulType);
    } catch (const c10::Error &error) {
      fail(name, ": ", error.what_without_backtrace());
    } catch (const std::exception &error) {
      fail(name, ": ", error.what());
    }
  };
}

} // namespace dsx
