// Collectives in which each peer gets bytes of its own. They are groups of
// messages, so a transport needs nothing new for them.

#pragma once

#include "runtime/executor/Backend.h"
#include "runtime/transport/Message.h"

namespace dsx {

inline bool isExchange(proto::Collective::Kind kind) {
  return kind == proto::Collective::ALL_TO_ALL ||
         kind == proto::Collective::SEND_NEXT;
}

using ReadInput = std::function<std::vector<int64_t>(int input)>;

/// Does what stays on the rank, and returns the messages for the rest. Throws
/// dsx::Error if they would leave the operands, which are contiguous.
/// `readInput` gives the elements of one that holds counts.
std::vector<Message> prepareExchange(proto::Collective::Kind kind,
                                     std::span<const Operand> inputs,
                                     const Operand &output, int rank, int ranks,
                                     Backend &backend,
                                     const ReadInput &readInput);

} // namespace dsx
