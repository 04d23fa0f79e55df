#include "shardwright/runtime/comm/record.h"

#include <map>
#include <memory>
#include <mutex>

namespace shardwright {
namespace {

struct Listeners {
  std::mutex mutex;
  uint64_t next_id = 0;
  std::map<uint64_t, std::shared_ptr<CollectiveListener::Callback>> callbacks;
};

Listeners& listeners() {
  static auto* const all = new Listeners();
  return *all;
}

thread_local int open_round_count = 0;

}  // namespace

RoundOfCollective::RoundOfCollective() { ++open_round_count; }
RoundOfCollective::~RoundOfCollective() { --open_round_count; }

CollectiveListener::CollectiveListener(Callback callback) {
  const std::scoped_lock lock(listeners().mutex);
  id_ = listeners().next_id++;
  listeners().callbacks[id_] = std::make_shared<Callback>(std::move(callback));
}

CollectiveListener::~CollectiveListener() {
  const std::scoped_lock lock(listeners().mutex);
  listeners().callbacks.erase(id_);
}

void announce_collective(const char* kind, const std::vector<int>& ranks, int64_t bytes) {
  if (open_round_count > 0) return;
  std::unique_lock lock(listeners().mutex);
  // A callback may wait for Python's interpreter lock, so it runs without ours.
  const auto callbacks = listeners().callbacks;
  lock.unlock();
  for (const auto& [id, callback] : callbacks) (*callback)({kind, ranks, bytes});
}

}  // namespace shardwright
