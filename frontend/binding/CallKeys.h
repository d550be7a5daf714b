// Writes a call of PyTorch as bytes, which are equal for calls that compute the
// same in the present modes of PyTorch.

#pragma once

#include <c10/util/flat_hash_map.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace dsx {

/// Numbers the tensors of one call of a model in the order that they appear.
class CallKeys {
public:
  /// `values` gains those tensors. `arguments` has the index of each tensor
  /// argument by its id, and `owner` is that of the call's sizes.
  CallKeys(pybind11::list values, const pybind11::dict &arguments,
           pybind11::object owner);

  /// Null if an argument cannot be compared. Valid until the next is written.
  const std::string *write(PyObject *function, PyObject *args,
                           PyObject *kwargs);

  /// Gives a tensor the next number. A stand-in needs no description.
  int add(PyObject *tensor, std::string description = {});
  /// One that has yet to appear, and must outlive the call.
  void addArgument(PyObject *tensor, int index) {
    argumentIndices[tensor] = index;
  }
  /// The number of a tensor, or -1.
  int find(PyObject *tensor) const;
  /// Forgets the tensors after the first `count`.
  void truncate(size_t count);

  pybind11::list values;
  pybind11::object owner;
  /// A part of each key.
  int context = 0;

private:
  void writeModes();
  bool writeValue(PyObject *value, int depth);
  bool writeOther(PyObject *value, int depth);
  bool writeNumber(PyObject *value, int depth);
  bool writeTensor(int number);
  std::string describe(PyObject *value) const;

  ska::flat_hash_map<PyObject *, int> numbers, argumentIndices;
  std::vector<std::string> descriptions;
  std::string key;
};

} // namespace dsx
