// What runs for each call of PyTorch that a model's Python makes, while those
// are the calls of a log. _runtime.pyi documents the classes.

#pragma once

#include <pybind11/pybind11.h>

namespace dsx {

void bindCalls(pybind11::module_ &module);

} // namespace dsx
