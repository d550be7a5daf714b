// What all transports compute and say alike.

#include "runtime/transport/Transport.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

namespace dsx {

Transport::Transport(Group ranks) : group(std::move(ranks)) {
  if (getRank() < 0 || getRank() >= getRanks())
    fail("there is no rank ", getRank(), " among ", getRanks(), " members");
}

Transport::Ticket Transport::startMessages(std::vector<Message> messages,
                                           std::string label) {
  for (const Message &message : messages)
    if (message.peer < 0 || message.peer >= getRanks() ||
        message.peer == getRank())
      fail(label, " names ", message.peer, ", which is not another of the ",
           getRanks(), " ranks");
  std::erase_if(messages,
                [](const Message &message) { return message.bytes == 0; });
  return startGroup(std::move(messages), std::move(label));
}

Shares Transport::divide(const Transfer &transfer) const {
  int64_t ranks = getRanks(), row = transfer.elements / transfer.rows;
  // A broadcast is a gather in which the first rank owns everything.
  int64_t piece =
      transfer.kind == proto::Collective::BROADCAST
          ? row
          : (row / transfer.granule + ranks - 1) / ranks * transfer.granule;
  Shares shares{std::vector<int64_t>(ranks + 1), transfer.rows};
  for (int64_t rank = 0; rank <= ranks; ++rank)
    shares.bounds[rank] =
        std::min(rank * piece, row) * getElementBytes(transfer.type);
  return shares;
}

int64_t Transport::countBytesSent(const Transfer &transfer) const {
  int64_t own = divide(transfer).getBytes(getRank());
  int64_t gathering = own * (getRanks() - 1);
  int64_t reducing = transfer.elements * getElementBytes(transfer.type) - own;
  if (transfer.kind == proto::Collective::ALL_REDUCE)
    return reducing + gathering;
  return transfer.kind == proto::Collective::REDUCE_SCATTER ? reducing
                                                            : gathering;
}

std::string Transport::describeLateness(int rank, Seconds timeout) const {
  return concat("rank ", getMember(rank), " did not arrive within ",
                timeout.count(), " s. All ranks must make the same calls; if ",
                "it is merely slow, raise `timeout`");
}

std::string Transport::describeFailure(const std::string &label,
                                       const std::string &reason) const {
  return concat(label, " failed on rank ", getMember(getRank()), ": ", reason);
}

} // namespace dsx
