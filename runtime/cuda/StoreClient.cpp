// Makes each request on a thread that can be left behind.

#include "runtime/cuda/StoreClient.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <thread>

namespace dsx {

StoreClient::StoreClient(c10::intrusive_ptr<c10d::Store> store,
                         std::chrono::duration<double> patience)
    : store(std::move(store)), patience(patience) {}

StoreClient::~StoreClient() = default;

StoreClient::Answer
StoreClient::ask(std::function<Answer(c10d::Store &)> request) {
  std::packaged_task<Answer()> task(
      [held = store, request = std::move(request)]() -> Answer {
        try {
          return request(*held);
        } catch (const std::exception &) {
          return std::nullopt;
        }
      });
  std::future<Answer> answer = task.get_future();
  std::thread thread(std::move(task));
  if (answer.wait_for(patience) == std::future_status::ready) {
    thread.join();
    return answer.get();
  }
  thread.detach();
  std::scoped_lock lock(mutex);
  overdue = std::move(answer);
  return std::nullopt;
}

void StoreClient::post(const std::string &key, const std::string &text) {
  ask([key, text](c10d::Store &target) -> Answer {
    target.set(key, text);
    return std::nullopt;
  });
}

/// Reads are repeated, and would pile up behind one that blocks.
bool StoreClient::isBlocked() {
  std::scoped_lock lock(mutex);
  return overdue.valid() &&
         overdue.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

std::optional<std::string> StoreClient::await(const std::string &key) {
  if (isBlocked())
    return std::nullopt;
  auto limit = std::chrono::ceil<std::chrono::milliseconds>(patience / 2);
  return ask([key, limit](c10d::Store &source) -> Answer {
    source.wait({key}, limit);
    return source.get_to_str(key);
  });
}

std::optional<std::string> StoreClient::read(const std::string &key) {
  if (isBlocked())
    return std::nullopt;
  return ask([key](c10d::Store &source) -> Answer {
    return source.check({key}) ? Answer(source.get_to_str(key)) : std::nullopt;
  });
}

} // namespace dsx
