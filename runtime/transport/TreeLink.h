// The link among the hosts of a large job, for headers and other small things.
// A rank is connected to its parent and its children alone.

#pragma once

#include "runtime/transport/Link.h"

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <memory>
#include <vector>

namespace c10d {
class Backend;
} // namespace c10d

namespace dsx {

/// In rising order: the parent, unless `rank` is 0, and up to four children.
std::vector<int> listTreeNeighbours(int rank, int ranks);

/// For each neighbour, a Gloo group of the two ranks.
using TreeEdges = std::map<int, c10::intrusive_ptr<c10d::Backend>>;

/// As a Gloo link, it takes the groups over and needs a worker. It carries no
/// messages and no rows. It adds subtree by subtree, alike for all ranks.
std::unique_ptr<Link> makeTreeLink(int rank, int ranks, const TreeEdges &edges);

} // namespace dsx
