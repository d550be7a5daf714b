// Whatever can end now still can after anything else has, so one order of
// playing stands for all.

#include "passes/verify/StreamSimulator.h"

#include "runtime/program/Error.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

namespace dsx {
namespace {

class Gpu {
public:
  explicit Gpu(const StreamCommands &commands)
      : commands(&commands), ended(commands.size()) {}

  /// Queues all that it can before a wait holds it up.
  void advance() {
    for (; next < commands->size(); ++next) {
      if (const auto *start = std::get_if<StreamStart>(&(*commands)[next]))
        queues[static_cast<size_t>(start->stream)].push_back(next);
      else if (!ended.at(std::get<StreamWait>((*commands)[next]).command))
        return;
    }
  }

  const StreamStart *findFirst(size_t stream) const {
    return queues[stream].empty()
               ? nullptr
               : &std::get<StreamStart>((*commands)[queues[stream].front()]);
  }

  void endFirst(size_t stream) {
    ended[queues[stream].front()] = true;
    queues[stream].pop_front();
    advance();
  }

private:
  const StreamCommands *commands;
  size_t next = 0;
  std::vector<bool> ended;
  std::array<std::deque<size_t>, kStreams> queues;
};

} // namespace

std::optional<std::string>
findStreamFault(const std::vector<StreamCommands> &ranks) {
  std::vector<Gpu> gpus;
  for (const StreamCommands &commands : ranks)
    gpus.emplace_back(commands).advance();
  auto isMet = [&](const StreamStart *own, size_t stream) {
    return own && std::ranges::all_of(own->ranks, [&](int rank) {
             const StreamStart *other = gpus.at(rank).findFirst(stream);
             return other && other->ranks == own->ranks;
           });
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t number = 0; number < gpus.size(); ++number) {
      for (size_t stream = 0; stream < kStreams; ++stream) {
        while (isMet(gpus[number].findFirst(stream), stream)) {
          const StreamStart &own = *gpus[number].findFirst(stream);
          for (int rank : own.ranks) {
            if (const StreamStart &other = *gpus[rank].findFirst(stream);
                other != own)
              return concat("rank ", number, " would start ", own.name,
                            " where rank ", rank, " starts ", other.name);
            gpus[rank].endFirst(stream);
          }
          moved = true;
        }
      }
    }
  }
  std::string waits;
  for (size_t number = 0; number < gpus.size(); ++number)
    for (size_t stream = 0; stream < kStreams; ++stream)
      if (const StreamStart *first = gpus[number].findFirst(stream))
        waits += concat("\n  rank ", number, " waits in ", first->name);
  return waits.empty() ? std::nullopt
                       : std::optional("the streams deadlock:" + waits);
}

} // namespace dsx
