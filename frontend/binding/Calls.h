// What runs for each call of PyTorch that a model's Python makes: the key by
// which the call is compared with a recorded one, and a stand-in for its
// result. _runtime.pyi documents the classes.

#pragma once

#include <pybind11/pybind11.h>

namespace dsx {

void bindCalls(pybind11::module_ &module);

} // namespace dsx
