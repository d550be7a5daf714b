// Replays the graph segments of a function that do the very same from call to
// call, so that a device can start each as one piece of work.
//
// A graph segment ends at a collective, at anything that depends on the seed or
// on a measured size, and at any use of a tensor that callers make anew for
// each call. Those instructions run as usual, so nothing is copied to a fixed
// place.

#pragma once

#include "runtime/executor/Backend.h"

#include <list>
#include <mutex>
#include <thread>

namespace dsx {

using Replayable = std::function<void()>;

/// Turns work into a cheaper way to do the same. It must not do it.
using Recorder = std::function<Replayable(Replayable)>;

struct GraphSegment {
  /// Those that run under the call's conditions.
  std::vector<int> instructions;
  /// Empty until a call gets there.
  Replayable replay;
};

/// By their first instruction.
using GraphSegments = std::map<int, GraphSegment>;

/// The graph segments of one function, for each kind of call that keeps coming.
class Replays {
public:
  /// All that decides what the graph segments of a call do.
  struct ReplayKey {
    std::shared_ptr<const Plan> plan;
    std::vector<bool> conditions;
    /// Of the arena, and of the bindings that `lasts`.
    std::vector<const std::byte *> addresses;
    /// Libraries set themselves up for each thread, and cannot while recorded.
    std::thread::id thread = std::this_thread::get_id();

    bool operator==(const ReplayKey &) const = default;
  };

  /// Whether callers tend to pass the same memory again.
  static bool lasts(const proto::Binding &binding);

  /// Null until the situation has come often enough to be worth recording.
  std::shared_ptr<GraphSegments> find(const proto::Function &function,
                                      ReplayKey situation);

private:
  struct Entry {
    ReplayKey situation;
    int calls = 0;
    std::shared_ptr<GraphSegments> graphSegments;
  };

  std::mutex mutex;
  /// The most recently used comes first.
  std::list<Entry> entries;
};

} // namespace dsx
