// Transfers between two members, in which the rest of the group takes no part.

#include "shardwright/runtime/comm/group.h"

namespace shardwright {

std::vector<Wait> Group::start_errands(const std::vector<Errand>& errands, bool as_batch) const {
  std::vector<Wait> waits;
  if (errands.empty()) return waits;
  Requests requests;
  monitor_.watch(errands[0].text, [&] { requests = transport_.start_errands(errands, as_batch); });
  for (size_t index = 0; index < errands.size(); ++index) {
    const Errand& errand = errands[index];
    // The backend may hold the data only weakly, and its requests can be waited for only once.
    waits.emplace_back([this, call = Call{errand.text, errand.tag, errand.message.data.device()},
                        data = errand.message.data,
                        left = std::make_shared<Requests>(1, requests[index])] {
      complete(call, [&] { return std::exchange(*left, {}); });
    });
  }
  return waits;
}

bool Group::meets_within(std::chrono::milliseconds limit) const {
  return size() == 1 || transport_.meets_within(ranks_[own_index_], limit);
}

void Group::abort() const {
  if (size() > 1) transport_.abort(ranks_[own_index_]);
}

}  // namespace shardwright
