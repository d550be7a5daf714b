// The ranks' store, for a thread that must keep the time. A TCPStore throws if
// its host has died, and blocks for ever if its host is stopped.

#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>

namespace c10d {
class Store;
} // namespace c10d

namespace dsx {

/// Any thread may call. No call throws, or lasts longer than `patience`.
class StoreClient {
public:
  StoreClient(c10::intrusive_ptr<c10d::Store> store,
              std::chrono::duration<double> patience);
  ~StoreClient();

  void post(const std::string &key, const std::string &text);
  /// Nothing if the key is absent, or the store does not answer.
  std::optional<std::string> read(const std::string &key);
  /// The same, but it gives the key half of `patience` to appear.
  std::optional<std::string> await(const std::string &key);

private:
  using Answer = std::optional<std::string>;

  Answer ask(std::function<Answer(c10d::Store &)> request);
  bool isBlocked();

  c10::intrusive_ptr<c10d::Store> store;
  std::chrono::duration<double> patience;
  std::mutex mutex;
  /// Of the last request that was given up on.
  std::future<Answer> overdue;
};

} // namespace dsx
