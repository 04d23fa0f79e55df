// Transfers between two members, in which the rest of the group takes no part.

#include "shardwright/runtime/comm/group.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {

std::vector<Wait> Group::start_transfers(const std::vector<PointToPoint>& transfers,
                                         bool as_batch) const {
  std::vector<Wait> waits;
  if (transfers.empty()) return waits;
  Requests requests;
  const WaitLedger::Entry entry;
  monitor_.watch(transfers[0].text,
                 [&] { requests = transport_->start_transfers(transfers, as_batch); });
  for (size_t index = 0; index < transfers.size(); ++index) {
    const PointToPoint& transfer = transfers[index];
    // The backend may hold the data only weakly, and its requests can be waited for only once.
    waits.emplace_back([this,
                        call = Call{transfer.sends ? "send" : "receive", transfer.text,
                                    transfer.tag, transfer.message.data.device()},
                        data = transfer.message.data,
                        left = std::make_shared<Requests>(1, requests[index])] {
      complete(call, [&] { return std::exchange(*left, {}); });
    });
  }
  return waits;
}

void Group::abort() const {
  if (size() > 1) transport_->abort(ranks_[own_index_]);
}

}  // namespace shardwright
