// Runs each collective, or group of messages, when it is awaited: copy out,
// communicate, copy back.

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
    queue.emplace_back([this, transfer = std::move(transfer)](Seconds timeout) {
      perform(transfer, timeout);
    });
    return ++started;
  }

  void wait(Ticket ticket, Seconds timeout) override {
    while (!queue.empty() && started - queue.size() < ticket) {
      auto next = std::move(queue.front());
      queue.pop_front();
      next(timeout);
    }
  }

  void abort(const std::string &reason) override {
    host->abort(reason);
    queue.clear();
  }

  bool isBroken() override { return host->isBroken(); }

private:
  Ticket startGroup(std::vector<Message> messages, std::string label) override {
    queue.emplace_back([this, messages = std::move(messages),
                        label = std::move(label)](Seconds timeout) {
      exchange(messages, label, timeout);
    });
    return ++started;
  }

  void exchange(std::vector<Message> messages, const std::string &label,
                Seconds timeout) {
    std::vector<at::Tensor> there, here;
    for (Message &message : messages) {
      there.push_back(viewBytes(message.data, message.bytes, device));
      bool sends = message.kind == Message::Kind::Send;
      here.push_back(sends ? there.back().cpu()
                           : at::empty({message.bytes}, at::kByte));
      message.data = static_cast<std::byte *>(here.back().data_ptr());
    }
    host->wait(host->startMessages(messages, label), timeout);
    for (size_t index = 0; index < messages.size(); ++index)
      if (messages[index].kind == Message::Kind::Receive)
        there[index].copy_(here[index]);
  }

  void perform(Transfer transfer, Seconds timeout) {
    Shares shares = divide(transfer);
    auto countBytes = [&](proto::Collective::Kind kindOfPiece) {
      return transfer.kind == kindOfPiece ? shares.getBytes(getRank())
                                          : shares.rows * shares.bounds.back();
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
  std::deque<std::function<void(Seconds)>> queue;
  Ticket started = 0;
};

} // namespace

std::shared_ptr<Transport> makeStagedTransport(std::shared_ptr<Transport> host,
                                               c10::Device device) {
  return std::make_shared<StagedTransport>(std::move(host), device);
}

} // namespace dsx
