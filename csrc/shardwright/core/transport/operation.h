#pragma once

#include <atomic>
#include <memory>
#include <stdexcept>

namespace shardwright {

// After one of these an endpoint touches no caller's memory, and all its operations fail.
class TransportError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A send, a receive or a sum that has been started.
struct Operation {
  static constexpr int kEveryone = -1;

  // The member that it depends on.
  int peer = kEveryone;
  std::atomic<bool> is_done = false;
};
using Ticket = std::shared_ptr<Operation>;

}  // namespace shardwright
