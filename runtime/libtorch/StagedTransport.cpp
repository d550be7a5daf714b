// Runs each collective when it is awaited: copy out, communicate, copy back.

#include "runtime/libtorch/StagedTransport.h"

#include "runtime/libtorch/Tensors.h"

#include <ATen/ops/empty.h>

#include <deque>

namespace dsx {
namespace {

class StagedTransport final : public Transport {
public:
  StagedTransport(std::shared_ptr<Transport> host, c10::Device device)
      : Transport(host->getGroup()), host(std::move(host)), device(device) {}

  bool isOnHost() const override { return false; }

  Ticket start(Transfer transfer) override {
    queue.push_back(std::move(transfer));
    return ++started;
  }

  void wait(Ticket ticket, Seconds timeout) override {
    while (!queue.empty() && started - queue.size() < ticket) {
      Transfer next = std::move(queue.front());
      queue.pop_front();
      perform(std::move(next), timeout);
    }
  }

  void abort(const std::string &reason) override {
    host->abort(reason);
    queue.clear();
  }

  bool isBroken() override { return host->isBroken(); }

private:
  void perform(Transfer transfer, Seconds timeout) {
    std::vector<int64_t> bounds = divide(transfer);
    auto countBytes = [&](proto::Collective::Kind kindOfPiece) {
      return transfer.kind == kindOfPiece ? bounds[1] : bounds.back();
    };
    at::Tensor target = viewBytes(
        transfer.output, countBytes(proto::Collective::REDUCE_SCATTER), device);
    at::Tensor input, output;
    if (transfer.input) {
      input = viewBytes(transfer.input,
                        countBytes(proto::Collective::ALL_GATHER), device)
                  .cpu();
      transfer.input = static_cast<std::byte *>(input.data_ptr());
      output = at::empty(target.sizes(), at::kByte);
    } else {
      output = target.cpu();
    }
    transfer.output = static_cast<std::byte *>(output.data_ptr());
    host->wait(host->start(std::move(transfer)), timeout);
    target.copy_(output);
  }

  std::shared_ptr<Transport> host;
  c10::Device device;
  std::deque<Transfer> queue;
  Ticket started = 0;
};

} // namespace

std::shared_ptr<Transport> makeStagedTransport(std::shared_ptr<Transport> host,
                                               c10::Device device) {
  return std::make_shared<StagedTransport>(std::move(host), device);
}

} // namespace dsx
