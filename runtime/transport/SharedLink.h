// The link between the ranks of one host.

#pragma once

#include "runtime/transport/Link.h"
#include "runtime/transport/SharedSegment.h"

#include <memory>

namespace dsx {

/// The size of the segment that `ranks` need.
size_t getSharedLinkBytes(int ranks);

/// With `spin`, a rank that waits keeps its core for a moment before it sleeps.
/// That pays only if nothing else could use the core.
std::unique_ptr<Link> makeSharedLink(std::shared_ptr<SharedSegment> segment,
                                     int rank, int ranks, bool spin);

} // namespace dsx
