// What runs for each call of PyTorch that a model's Python makes, while those
// are the calls of a log.

#include "frontend/binding/Binding.h"
#include "frontend/binding/CallKeys.h"

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <span>
#include <utility>
#include <variant>

namespace py = pybind11;
using namespace dsx;

namespace {

constexpr const char *noData =
    "this tensor is a stand-in of dsx, which has no data until the model's "
    "forward has returned";

/// Each Python object gets the other's tensor. PyTorch's own refuses a tensor
/// with weak references, which its profiler keeps when it records shapes.
void swapTensors(py::handle first, py::handle second) {
  if (!THPVariable_Check(first.ptr()) || !THPVariable_Check(second.ptr()))
    throw py::type_error("only tensors can be swapped");
  // These keep both objects' counts of references right meanwhile.
  at::Tensor ofFirst = THPVariable_Unpack(first.ptr());
  at::Tensor ofSecond = THPVariable_Unpack(second.ptr());
  reinterpret_cast<THPVariable *>(first.ptr())->cdata = ofSecond;
  reinterpret_cast<THPVariable *>(second.ptr())->cdata = ofFirst;
  ofSecond.unsafeGetTensorImpl()->pyobj_slot()->store_pyobj(first.ptr());
  ofFirst.unsafeGetTensorImpl()->pyobj_slot()->store_pyobj(second.ptr());
}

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

  py::object make() {
    if (spare)
      return std::move(spare);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), keys, c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return py::cast(std::move(tensor));
  }

  /// Keeps one of its own for the next call, if nobody could tell. To make and
  /// free them would take longer than to compare the calls.
  void takeBack(PyObject *standIn) {
    PyTypeObject *type = Py_TYPE(standIn);
    if (Py_REFCNT(standIn) != 1 ||
        reinterpret_cast<PyObject *>(type) != THPVariableClass)
      return;
    c10::TensorImpl *impl = THPVariable_Unpack(standIn).unsafeGetTensorImpl();
    PyObject *attributes = *_PyObject_GetDictPtr(standIn);
    // `is_alias_of` would ask for the data of one that has become a result.
    bool isStandIn = impl->unsafe_storage().unsafeGetStorageImpl() ==
                     storage.unsafeGetStorageImpl();
    if (isStandIn && !impl->autograd_meta() && !impl->is_inference() &&
        (!attributes || PyDict_GET_SIZE(attributes) == 0) &&
        !*PyObject_GET_WEAKREFS_LISTPTR(standIn))
      spare = py::reinterpret_borrow<py::object>(standIn);
  }

private:
  std::vector<int64_t> sizes, strides;
  at::ScalarType dtype;
  c10::DispatchKeySet keys;
  c10::Storage storage;
  py::object spare;
};

using Factory = std::shared_ptr<StandInFactory>;

/// The answer to a query of sizes.
struct Sizes {
  /// `int`, `tuple` or `torch.Size`.
  py::object type;
  /// Into the sizes of the call.
  std::vector<size_t> indices;
  /// The origin of each. There are none if the ints are plain.
  py::tuple expressions;
};

/// The steps of a log. One without a key is left to Python.
struct Script {
  struct Step {
    std::string key;
    /// A new stand-in, the number of a tensor, sizes, or a constant.
    std::variant<Factory, int, Sizes, py::object> result;
  };
  std::vector<Step> steps;
};

class Follower {
public:
  Follower(py::list values, const py::dict &arguments, py::object owner,
           py::object sizeClass)
      : keys(std::move(values), arguments, std::move(owner)),
        sizeClass(std::move(sizeClass)) {}

  py::object encode(py::handle function, py::handle args, py::handle kwargs) {
    const std::string *key =
        keys.write(function.ptr(), args.ptr(), kwargs.ptr());
    return key ? py::object(py::bytes(*key)) : py::none();
  }

  py::object add(const Factory &factory) {
    py::object standIn = factory->make();
    made.emplace_back(keys.add(standIn.ptr()), factory);
    return standIn;
  }

  void follow(std::shared_ptr<Script> next, py::list nextSizes) {
    script = std::move(next);
    sizes = std::move(nextSizes);
  }

  /// The result of a call that is the script's next, or else null.
  py::object answer(PyObject *function, PyObject *args, PyObject *kwargs) {
    if (!script || position >= script->steps.size())
      return {};
    const Script::Step &step = script->steps[position];
    const std::string *key = keys.write(function, args, kwargs);
    if (!key || *key != step.key)
      return {};
    ++position;
    if (const auto *factory = std::get_if<Factory>(&step.result))
      return add(*factory);
    if (const int *number = std::get_if<int>(&step.result))
      return keys.values[*number];
    if (const auto *query = std::get_if<Sizes>(&step.result))
      return answerSizes(*query);
    return std::get<py::object>(step.result);
  }

  py::tuple listLive() const {
    py::list live;
    for (const auto &[number, factory] : made)
      if (Py_REFCNT(PyList_GET_ITEM(keys.values.ptr(), number)) > 1)
        live.append(number);
    return live;
  }

  void release() {
    for (const auto &[number, factory] : std::exchange(made, {}))
      factory->takeBack(PyList_GET_ITEM(keys.values.ptr(), number));
    keys.truncate(0);
    script.reset();
  }

  void truncate(size_t count) {
    std::erase_if(made, [&](const auto &each) {
      return std::cmp_greater_equal(each.first, count);
    });
    keys.truncate(count);
  }

  CallKeys keys;
  size_t position = 0;

private:
  py::object answerSizes(const Sizes &query) {
    static const py::handle origin = PyUnicode_InternFromString("origin");
    py::tuple items(query.indices.size());
    for (size_t at = 0; at < query.indices.size(); ++at) {
      py::object size = sizes[query.indices[at]];
      if (!query.expressions.empty()) {
        size = sizeClass(size);
        py::setattr(size, origin,
                    py::make_tuple(keys.owner, query.expressions[at]));
      }
      items[at] = size;
    }
    if (query.type.ptr() == reinterpret_cast<PyObject *>(&PyLong_Type))
      return items[0];
    return query.type(items);
  }

  py::object sizeClass;
  std::shared_ptr<Script> script;
  py::list sizes;
  /// The numbers of the stand-ins.
  std::vector<std::pair<int, Factory>> made;
};

/// A mode's `__torch_function__`, without pybind11's dispatch. `self` holds a
/// capsule of the follower, what keeps that alive, and the function to fall
/// back on, which takes the same arguments.
PyObject *intercept(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  std::span given(args, count);
  try {
    auto *follower = static_cast<Follower *>(
        PyCapsule_GetPointer(PyTuple_GET_ITEM(self, 0), nullptr));
    if (count >= 4)
      if (py::object result = follower->answer(given[1], given[3],
                                               count > 4 ? given[4] : Py_None))
        return result.release().ptr();
  } catch (py::error_already_set &error) {
    error.restore();
    return nullptr;
  } catch (const std::exception &error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return PyObject_Vectorcall(PyTuple_GET_ITEM(self, 2), args, count, nullptr);
}

py::object makeInterceptor(const py::object &follower,
                           const py::object &fallback) {
  static PyMethodDef definition{"__torch_function__",
                                _PyCFunction_CAST(intercept), METH_FASTCALL,
                                nullptr};
  py::tuple self = py::make_tuple(py::capsule(follower.cast<Follower *>()),
                                  follower, fallback);
  return py::reinterpret_steal<py::object>(
      PyCFunction_New(&definition, self.ptr()));
}

} // namespace

void dsx::bindCalls(py::module_ &module) {
  module.attr("no_data_message") = noData;
  py::class_<StandInFactory, Factory>(module, "StandInFactory")
      .def(py::init<std::vector<int64_t>, std::vector<int64_t>, at::ScalarType,
                    c10::Device>())
      .def("make", &StandInFactory::make);
  module.def("swap_tensors", swapTensors);
  py::class_<Script, std::shared_ptr<Script>>(module, "Script")
      .def(py::init<>())
      .def("add_stand_in",
           [](Script &self, std::string key, Factory factory) {
             self.steps.push_back({std::move(key), std::move(factory)});
           })
      .def("add_tensor",
           [](Script &self, std::string key, int number) {
             self.steps.push_back({std::move(key), number});
           })
      .def("add_sizes",
           [](Script &self, std::string key, py::object type,
              std::vector<size_t> indices, py::tuple expressions) {
             self.steps.push_back(
                 {std::move(key), Sizes{std::move(type), std::move(indices),
                                        std::move(expressions)}});
           })
      .def("add_constant", [](Script &self, std::string key, py::object value) {
        self.steps.push_back({std::move(key), std::move(value)});
      });
  py::class_<Follower>(module, "Follower")
      .def(py::init<py::list, py::dict, py::object, py::object>())
      .def("encode", &Follower::encode)
      .def("add", &Follower::add)
      .def("find",
           [](Follower &self, py::handle tensor) {
             return self.keys.find(tensor.ptr());
           })
      .def("add_argument",
           [](Follower &self, py::handle tensor, int index) {
             self.keys.addArgument(tensor.ptr(), index);
           })
      .def("follow", &Follower::follow)
      .def("make_interceptor", makeInterceptor)
      .def("list_live", &Follower::listLive)
      .def("truncate", &Follower::truncate)
      .def("release", &Follower::release)
      .def_readwrite("position", &Follower::position)
      .def_property(
          "context", [](Follower &self) { return self.keys.context; },
          [](Follower &self, int context) { self.keys.context = context; });
}
