// Encodes a call's arguments, and the modes that it is made in.

#include "frontend/binding/CallKeys.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>
#include <utility>

namespace py = pybind11;
using namespace dsx;

namespace {

constexpr int deepestNesting = 64;

template <typename... Types>
void put(std::string &text, Types... values) {
  std::array<char, (sizeof(Types) + ...)> bytes{};
  char *next = bytes.data();
  ((next = std::ranges::copy(
               std::bit_cast<std::array<char, sizeof(Types)>>(values), next)
               .out),
   ...);
  text.append(bytes.data(), bytes.size());
}

uintptr_t addressOf(const void *object) {
  return reinterpret_cast<uintptr_t>(object);
}

/// What stays the same object from call to call. Each read of a property makes
/// a new wrapper of its descriptor's method.
uintptr_t identify(py::handle function) {
  static const py::handle wrapper =
      py::type::handle_of(py::none().attr("__eq__"));
  static const py::handle self = PyUnicode_InternFromString("__self__");
  return addressOf(py::type::handle_of(function).is(wrapper)
                       ? py::getattr(function, self).ptr()
                       : function.ptr());
}

/// The order of the dimensions in memory, and where there are gaps. They decide
/// whether an op gives a view or a copy.
void putStrides(std::string &text, const at::Tensor &tensor) {
  put(text, tensor.is_contiguous());
  if (tensor.is_contiguous())
    return;
  std::vector<int64_t> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t dim) {
    return std::pair(tensor.stride(dim), -dim);
  });
  int64_t dense = 1;
  for (int64_t dim : order) {
    put(text, dim, tensor.stride(dim) == dense);
    dense = tensor.stride(dim) * tensor.size(dim);
  }
}

} // namespace

CallKeys::CallKeys(py::list values, const py::dict &arguments, py::object owner)
    : values(std::move(values)), owner(std::move(owner)) {
  for (auto [address, index] : arguments)
    argumentIndices[static_cast<PyObject *>(PyLong_AsVoidPtr(address.ptr()))] =
        index.cast<int>();
}

const std::string *CallKeys::write(PyObject *function, PyObject *args,
                                   PyObject *kwargs) {
  key.clear();
  put(key, identify(function));
  writeModes();
  bool hasKeywords = PyDict_Check(kwargs) && PyDict_GET_SIZE(kwargs) > 0;
  if (!writeValue(args, 0) || (hasKeywords && !writeValue(kwargs, 0)))
    return nullptr;
  // So that equal keys give their results equal numbers.
  put(key, descriptions.size());
  return &key;
}

int CallKeys::add(PyObject *tensor, std::string description) {
  int number = static_cast<int>(descriptions.size());
  numbers[tensor] = number;
  values.append(py::handle(tensor));
  descriptions.push_back(std::move(description));
  return number;
}

int CallKeys::find(PyObject *tensor) const {
  auto found = numbers.find(tensor);
  return found == numbers.end() ? -1 : found->second;
}

void CallKeys::truncate(size_t count) {
  if (count >= descriptions.size())
    return;
  auto first = static_cast<Py_ssize_t>(count);
  for (Py_ssize_t at = first; count > 0 && at < PyList_GET_SIZE(values.ptr());
       ++at)
    numbers.erase(PyList_GET_ITEM(values.ptr(), at));
  if (count == 0)
    numbers.clear();
  descriptions.resize(count);
  PyList_SetSlice(values.ptr(), first, PY_SSIZE_T_MAX, nullptr);
}

void CallKeys::writeModes() {
  const c10::AutogradState &state = c10::AutogradState::get_tls_state();
  auto findAutocast = [](at::DeviceType device) {
    return at::autocast::is_autocast_enabled(device)
               ? at::autocast::get_autocast_dtype(device)
               : at::ScalarType::Undefined;
  };
  put(key, context, state.get_grad_mode(), state.get_fw_grad_mode(),
      c10::get_default_dtype_as_scalartype(),
      at::SavedTensorDefaultHooks::get_hooks().has_value(),
      // One is the tripwire.
      c10::impl::TorchDispatchModeTLS::stack_len() > 1,
      c10::impl::tls_is_dispatch_key_included(
          c10::DispatchKey::FuncTorchDynamicLayerFrontMode),
      findAutocast(at::kCPU), findAutocast(at::kCUDA));
}

bool CallKeys::writeValue(PyObject *value, int depth) {
  auto writeItem = [&](PyObject *item) { return writeValue(item, depth + 1); };
  if (depth > deepestNesting)
    return false;
  if (PyTuple_Check(value) || PyList_Check(value)) {
    std::span items(PySequence_Fast_ITEMS(value),
                    PySequence_Fast_GET_SIZE(value));
    put(key, PyList_Check(value) ? '[' : '(', static_cast<int>(items.size()));
    return std::ranges::all_of(items, writeItem);
  }
  if (PyLong_Check(value) && !PyBool_Check(value))
    return writeNumber(value, depth);
  if (int number = find(value); number >= 0)
    return writeTensor(number);
  if (value == Py_None || value == Py_Ellipsis || PyBool_Check(value) ||
      THPDtype_Check(value) || THPLayout_Check(value) ||
      THPMemoryFormat_Check(value) || PyType_Check(value)) {
    put(key, 'c', addressOf(value));
    return true;
  }
  if (!PyDict_CheckExact(value))
    return writeOther(value, depth);
  auto entries = py::reinterpret_borrow<py::dict>(value);
  put(key, '{', entries.size());
  return std::all_of(entries.begin(), entries.end(), [&](auto entry) {
    return writeItem(entry.first.ptr()) && writeItem(entry.second.ptr());
  });
}

bool CallKeys::writeOther(PyObject *value, int depth) {
  py::handle handle(value);
  if (PyUnicode_Check(value)) {
    auto text = handle.cast<std::string_view>();
    put(key, '"', text.size());
    key.append(text);
    return true;
  }
  if (PySlice_Check(value)) {
    const auto *slice = reinterpret_cast<PySliceObject *>(value);
    put(key, ':');
    return writeValue(slice->start, depth + 1) &&
           writeValue(slice->stop, depth + 1) &&
           writeValue(slice->step, depth + 1);
  }
  if (THPDevice_Check(value)) {
    auto device = handle.cast<c10::Device>();
    put(key, 'd', device.type(), device.index());
    return true;
  }
  if (PyFloat_Check(value))
    return writeNumber(value, depth);
  if (PyComplex_Check(value)) {
    put(key, 'j', PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value));
    return true;
  }
  if (!THPVariable_Check(value)) {
    // A process group or a reduction, which the log keeps alive.
    std::string_view type = Py_TYPE(value)->tp_name;
    put(key, 'c', addressOf(value));
    return type.ends_with(".ProcessGroup") || type.ends_with("RedOpType");
  }
  const at::Tensor &tensor = THPVariable_Unpack(value);
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         writeTensor(add(value, describe(value)));
}

bool CallKeys::writeNumber(PyObject *value, int depth) {
  // A size of this call counts by how it was computed, and not by its value.
  if (!PyLong_CheckExact(value) && !PyFloat_CheckExact(value)) {
    static const py::handle name = PyUnicode_InternFromString("origin");
    py::object origin = py::getattr(value, name, py::none());
    if (PyTuple_Check(origin.ptr()) && PyTuple_GET_SIZE(origin.ptr()) == 2 &&
        PyTuple_GET_ITEM(origin.ptr(), 0) == owner.ptr()) {
      put(key, 's');
      return writeValue(PyTuple_GET_ITEM(origin.ptr(), 1), depth + 1);
    }
  }
  if (!PyLong_Check(value)) {
    put(key, 'f', PyFloat_AsDouble(value));
    return true;
  }
  int overflow = 0;
  put(key, 'i', PyLong_AsLongLongAndOverflow(value, &overflow));
  return overflow == 0;
}

bool CallKeys::writeTensor(int number) {
  put(key, 't', number);
  key.append(descriptions[number]);
  return true;
}

/// All that an op may depend on, of a tensor that the model did not compute.
/// The sizes of an argument are the graph's to check.
std::string CallKeys::describe(PyObject *value) const {
  static const py::handle mark = PyUnicode_InternFromString("_is_param");
  const at::Tensor &tensor = THPVariable_Unpack(value);
  auto argument = argumentIndices.find(value);
  bool isArgument = argument != argumentIndices.end();
  PyObject *type = py::type::handle_of(value).ptr();
  bool isParameter =
      !isArgument && (type == ParameterClass ||
                      py::bool_(py::getattr(value, mark, py::none())));
  std::string text;
  text.reserve(64);
  // A parameter changes its class and its strides when it is sharded.
  put(text, tensor.scalar_type(), tensor.device().type(),
      tensor.device().index(), tensor.requires_grad(), tensor.dim(),
      isArgument ? argument->second : -1, isParameter,
      addressOf(isParameter ? value : type));
  if (!isArgument)
    for (int64_t size : tensor.sizes())
      put(text, size);
  if (!isParameter) {
    put(text, tensor.is_leaf());
    putStrides(text, tensor);
  }
  return text;
}
