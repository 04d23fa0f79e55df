#include "shardwright/runtime/comm/concurrency_limiter.h"

#include <set>

namespace shardwright {

void ConcurrencyLimiter::set_concurrency(Concurrency concurrency) {
  const std::scoped_lock lock(mutex_);
  concurrency_ = concurrency;
}

void ConcurrencyLimiter::admit(const void* group, bool is_within_host) {
  const std::scoped_lock lock(mutex_);
  peak_ = std::max<size_t>(peak_, 1);
  if (started_.empty()) return;
  std::set<const void*> groups{group};
  std::erase_if(started_, [&](const std::weak_ptr<Started>& entry) {
    const std::shared_ptr<Started> other = entry.lock();
    if (!other) return true;
    const bool may_overlap =
        other->group == group || concurrency_ == Concurrency::kAllGroups ||
        (concurrency_ == Concurrency::kWithinHost && is_within_host && other->is_within_host);
    if (!may_overlap) other->finish();
    if (other->wait) groups.insert(other->group);
    return !other->wait;
  });
  peak_ = std::max(peak_, groups.size());
}

Wait ConcurrencyLimiter::note_started(const void* group, bool is_within_host, Wait wait) {
  const auto started = std::make_shared<Started>(group, is_within_host, std::move(wait));
  const std::scoped_lock lock(mutex_);
  started_.push_back(started);
  return [started] { started->finish(); };
}

size_t ConcurrencyLimiter::take_peak() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(peak_, 0);
}

}  // namespace shardwright
