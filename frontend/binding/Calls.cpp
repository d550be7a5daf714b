#include "frontend/binding/Calls.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/util/flat_hash_map.h>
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

namespace {

constexpr const char *noData =
    "this tensor is a stand-in of dsx, which has no data until the model's "
    "forward has returned";
constexpr int deepestNesting = 64;

/// Makes plain tensors that have a shape and a device, but no memory.
class StandInFactory {
public:
  StandInFactory(std::vector<int64_t> sizes, std::vector<int64_t> strides,
                 at::ScalarType dtype, c10::Device device)
      : sizes(std::move(sizes)), strides(std::move(strides)), dtype(dtype),
        keys(c10::computeDispatchKey(dtype, at::kStrided, device)),
        storage(c10::Storage::use_byte_size_t(), 0,
                c10::DataPtr(nullptr, device)) {
    storage.unsafeGetStorageImpl()
        ->release_data_and_set_meta_custom_data_ptr_error_msg_(noData);
  }

  py::object make() const {
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), keys, c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return py::cast(std::move(tensor));
  }

private:
  std::vector<int64_t> sizes, strides;
  at::ScalarType dtype;
  c10::DispatchKeySet keys;
  c10::Storage storage;
};

/// Numbers the tensors of one call of a model in the order that they appear,
/// and writes each of its calls of PyTorch as bytes.
class CallEncoder {
public:
  CallEncoder(py::list values, const py::dict &arguments, py::object owner)
      : values(std::move(values)), owner(std::move(owner)) {
    for (auto [address, index] : arguments)
      argumentIndices[static_cast<PyObject *>(
          PyLong_AsVoidPtr(address.ptr()))] = index.cast<int>();
  }

  py::object encode(py::handle function, py::handle args, py::handle kwargs) {
    key.clear();
    writeFunction(function);
    writeModes();
    bool hasKeywords = !kwargs.is_none() && py::len(kwargs) > 0;
    if (!write(args.ptr(), 0) || (hasKeywords && !write(kwargs.ptr(), 0)))
      return py::none();
    // So that equal keys give their results equal numbers.
    put(values.size());
    return py::bytes(key);
  }

  py::object add(const StandInFactory &factory) {
    py::object tensor = factory.make();
    remember(tensor.ptr(), "");
    return tensor;
  }

  int find(py::handle tensor) const {
    auto found = numbers.find(tensor.ptr());
    return found == numbers.end() ? -1 : found->second;
  }

  void truncate(size_t count) {
    while (values.size() > count) {
      numbers.erase(values.attr("pop")().ptr());
      descriptions.pop_back();
    }
  }

  int context = 0;

private:
  template <typename T> static void put(std::string &text, T value) {
    auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
    text.append(bytes.data(), bytes.size());
  }
  template <typename T> void put(T value) { put(key, value); }
  void putAddress(const void *object) {
    put(reinterpret_cast<uintptr_t>(object));
  }

  void writeFunction(py::handle function) {
    // Each read of a property makes a new wrapper of its descriptor's method.
    static const py::handle wrapper =
        py::type::handle_of(py::none().attr("__eq__"));
    static const py::handle self = py::str("__self__").release();
    putAddress(py::type::handle_of(function).is(wrapper)
                   ? py::getattr(function, self).ptr()
                   : function.ptr());
  }

  void writeModes() {
    const c10::AutogradState &state = c10::AutogradState::get_tls_state();
    put(context);
    put(state.get_grad_mode());
    put(state.get_fw_grad_mode());
    put(c10::get_default_dtype_as_scalartype());
    put(at::SavedTensorDefaultHooks::get_hooks().has_value());
    put(c10::impl::tls_is_dispatch_key_included(
        c10::DispatchKey::FuncTorchDynamicLayerFrontMode));
    for (at::DeviceType device : {at::kCPU, at::kCUDA})
      put(at::autocast::is_autocast_enabled(device)
              ? at::autocast::get_autocast_dtype(device)
              : at::ScalarType::Undefined);
  }

  bool write(PyObject *value, int depth) {
    if (depth > deepestNesting)
      return false;
    if (auto found = numbers.find(value); found != numbers.end())
      return writeTensor(found->second);
    if (value == Py_None || value == Py_Ellipsis || PyBool_Check(value) ||
        THPDtype_Check(value) || THPLayout_Check(value) ||
        THPMemoryFormat_Check(value) || PyType_Check(value)) {
      put('c');
      putAddress(value);
      return true;
    }
    if (PyLong_Check(value) || PyFloat_Check(value))
      return writeNumber(value, depth);
    if (PyTuple_Check(value) || PyList_Check(value)) {
      put(PyList_Check(value) ? '[' : '(');
      std::span items(PySequence_Fast_ITEMS(value),
                      PySequence_Fast_GET_SIZE(value));
      put(items.size());
      return std::ranges::all_of(
          items, [&](PyObject *item) { return write(item, depth + 1); });
    }
    if (PyDict_CheckExact(value)) {
      auto entries = py::reinterpret_borrow<py::dict>(value);
      put('{');
      put(entries.size());
      return std::all_of(entries.begin(), entries.end(), [&](auto entry) {
        return write(entry.first.ptr(), depth + 1) &&
               write(entry.second.ptr(), depth + 1);
      });
    }
    return writeOther(value, depth);
  }

  bool writeOther(PyObject *value, int depth) {
    py::handle handle(value);
    if (PyUnicode_Check(value)) {
      auto text = handle.cast<std::string_view>();
      put('"');
      put(text.size());
      key.append(text);
      return true;
    }
    if (PySlice_Check(value)) {
      const auto *slice = reinterpret_cast<PySliceObject *>(value);
      put(':');
      return write(slice->start, depth + 1) && write(slice->stop, depth + 1) &&
             write(slice->step, depth + 1);
    }
    if (THPDevice_Check(value)) {
      put('d');
      putDevice(key, handle.cast<c10::Device>());
      return true;
    }
    if (PyComplex_Check(value)) {
      put('j');
      put(PyComplex_RealAsDouble(value));
      put(PyComplex_ImagAsDouble(value));
      return true;
    }
    if (!THPVariable_Check(value))
      return false;
    const at::Tensor &tensor = THPVariable_Unpack(value);
    if (tensor.layout() != at::kStrided || tensor.is_nested())
      return false;
    return writeTensor(remember(value, describe(value, tensor)));
  }

  bool writeNumber(PyObject *value, int depth) {
    // A size of this call counts by how it was computed, and not by its value.
    if (!PyLong_CheckExact(value) && !PyFloat_CheckExact(value)) {
      static const py::handle name = py::str("origin").release();
      py::object origin = py::getattr(value, name, py::none());
      if (PyTuple_Check(origin.ptr()) && py::len(origin) == 2 &&
          PyTuple_GetItem(origin.ptr(), 0) == owner.ptr()) {
        put('s');
        return write(PyTuple_GetItem(origin.ptr(), 1), depth + 1);
      }
    }
    if (PyFloat_Check(value)) {
      put('f');
      put(PyFloat_AsDouble(value));
      return true;
    }
    int overflow = 0;
    put('i');
    put(PyLong_AsLongLongAndOverflow(value, &overflow));
    return overflow == 0;
  }

  bool writeTensor(int number) {
    put('t');
    put(number);
    key.append(descriptions[number]);
    return true;
  }

  static void putDevice(std::string &text, c10::Device device) {
    put(text, device.type());
    put(text, device.index());
  }

  /// All that an op may depend on, of a tensor that the model did not compute.
  /// The sizes of an argument are the graph's to check.
  std::string describe(PyObject *value, const at::Tensor &tensor) const {
    static const py::handle mark = py::str("_is_param").release();
    std::string text;
    put(text, tensor.scalar_type());
    putDevice(text, tensor.device());
    put(text, tensor.requires_grad());
    put(text, tensor.dim());
    auto argument = argumentIndices.find(value);
    bool isArgument = argument != argumentIndices.end();
    put(text, isArgument ? argument->second : -1);
    if (!isArgument)
      for (int64_t size : tensor.sizes())
        put(text, size);
    py::handle type = py::type::handle_of(value);
    bool isParameter = !isArgument && (type.ptr() == ParameterClass ||
                                       py::bool_(py::getattr(value, mark, py::none())));
    // A parameter changes its class and its strides when it is sharded.
    put(text, isParameter);
    put(text, reinterpret_cast<uintptr_t>(isParameter ? value : type.ptr()));
    if (!isParameter) {
      put(text, tensor.is_leaf());
      describeStrides(text, tensor);
    }
    return text;
  }

  /// The order of the dimensions in memory, and where there are gaps. They
  /// decide whether an op gives a view or a copy.
  static void describeStrides(std::string &text, const at::Tensor &tensor) {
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
      put(text, dim);
      put(text, tensor.stride(dim) == dense);
      dense = tensor.stride(dim) * tensor.size(dim);
    }
  }

  int remember(PyObject *tensor, std::string description) {
    int number = static_cast<int>(values.size());
    numbers[tensor] = number;
    values.append(py::handle(tensor));
    descriptions.push_back(std::move(description));
    return number;
  }

  py::list values;
  py::object owner;
  ska::flat_hash_map<PyObject *, int> numbers, argumentIndices;
  std::vector<std::string> descriptions;
  std::string key;
};

} // namespace

void dsx::bindCalls(py::module_ &module) {
  module.attr("no_data_message") = noData;
  py::class_<StandInFactory>(module, "StandInFactory")
      .def(py::init<std::vector<int64_t>, std::vector<int64_t>, at::ScalarType,
                    c10::Device>())
      .def("make", &StandInFactory::make);
  py::class_<CallEncoder>(module, "CallEncoder")
      .def(py::init<py::list, py::dict, py::object>())
      .def("encode", &CallEncoder::encode)
      .def("add", &CallEncoder::add)
      .def("find", &CallEncoder::find)
      .def("truncate", &CallEncoder::truncate)
      .def_readwrite("context", &CallEncoder::context);
}
