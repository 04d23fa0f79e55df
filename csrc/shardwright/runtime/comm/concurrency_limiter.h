#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace shardwright {

// Waits for a collective that has been started. On an accelerator it makes the current stream wait.
// It may be called more than once.
using Wait = std::function<void()>;

// Which groups' collectives may be in flight together.
enum class Concurrency : uint8_t { kAllGroups, kWithinHost, kOneGroup };

// Holds a group's collective back until those of other groups that must not run beside it are done.
class ConcurrencyLimiter {
 public:
  void set_concurrency(Concurrency concurrency);

  // `group` only tells groups apart.
  void admit(const void* group, bool is_within_host);
  // Notes a collective that goes on while its caller does, until the result is called or dropped.
  Wait note_started(const void* group, bool is_within_host, Wait wait);

  // The most groups that have been in flight together since this was last asked.
  size_t take_peak();

 private:
  struct Started {
    const void* group = nullptr;
    bool is_within_host = false;
    Wait wait;

    void finish() {
      if (const Wait own = std::exchange(wait, {})) own();
    }
  };

  std::mutex mutex_;
  Concurrency concurrency_ = Concurrency::kAllGroups;
  std::vector<std::weak_ptr<Started>> started_;
  size_t peak_ = 0;
};

}  // namespace shardwright
