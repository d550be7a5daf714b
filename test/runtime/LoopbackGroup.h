// Gloo links over a process group of threads. PyTorch's wheels lack the headers
// to make a real Gloo group in C++; test_collectives.py runs on a real one.

#pragma once

#include "runtime/transport/Link.h"

#include <memory>
#include <vector>

namespace dsx {

std::vector<std::unique_ptr<Link>> makeLoopbackGlooLinks(int ranks);
std::vector<std::unique_ptr<Link>> makeLoopbackTreeLinks(int ranks);

} // namespace dsx
