// Sends and receives of Gloo's that are under way together.

#pragma once

#include "runtime/transport/Link.h"

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <vector>

namespace c10d {
class Backend;
class Work;
} // namespace c10d

namespace dsx {

class GlooPostings {
public:
  /// Messages are matched only within a tag.
  enum class Tag : uint8_t { Data, Notice, Unused };

  GlooPostings();
  ~GlooPostings();

  /// `message.peer` is a rank of the link, and `place` its rank in `group`.
  void add(c10d::Backend &group, int place, Message message,
           Tag tag = Tag::Data);
  /// Serves the peers that are left before it throws PeerLost, so that they all
  /// blame the one that went first.
  void await(Watch &watch);
  /// Whether all have ended within `limit`. If not, Gloo drops all connections
  /// of the group, which wakes whoever waits at either end. It has no other
  /// call for that.
  bool awaitOrHangUp(std::chrono::milliseconds limit);

private:
  struct Posting;
  std::vector<Posting> postings;
};

/// Drops the connections of `group` after `linger`.
void hangUp(c10d::Backend &group, int place, std::chrono::milliseconds linger);

} // namespace dsx
