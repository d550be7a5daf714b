// The link between hosts.

#pragma once

#include "runtime/transport/Link.h"

#include <c10/util/intrusive_ptr.h>

#include <memory>

namespace c10d {
class Backend;
} // namespace c10d

namespace dsx {

/// The link takes `group` over: closing it closes the group's connections. It
/// cannot poll while blocked, so its transport needs a worker.
std::unique_ptr<Link> makeGlooLink(c10::intrusive_ptr<c10d::Backend> group);

} // namespace dsx
