// Transfers between two members, in which the rest of the group takes no part.

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/group.h"
#include "shardwright/runtime/comm/tags.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {
namespace {

void pass_bytes(const Group& group, bool sends, int peer, void* data, size_t count,
                const std::string& use) {
  if (count == 0) return;
  const at::Tensor bytes = at::from_blob(data, {static_cast<int64_t>(count)}, at::kByte);
  group.start_transfers({{sends, {peer, bytes}, kLetterTag, use}}, false)[0]();
}

void send_letter(const Group& group, int peer, std::string letter, const std::string& use) {
  uint64_t size = letter.size();
  pass_bytes(group, true, peer, &size, sizeof(size), use);
  pass_bytes(group, true, peer, letter.data(), size, use);
}

std::string receive_letter(const Group& group, int peer, const std::string& use) {
  uint64_t size = 0;
  pass_bytes(group, false, peer, &size, sizeof(size), use);
  std::string letter(size, '\0');
  pass_bytes(group, false, peer, letter.data(), size, use);
  return letter;
}

}  // namespace

std::vector<std::string> Group::collect_letters(const std::string& letter,
                                                const std::string& use) const {
  if (own_index_ > 0) {
    send_letter(*this, ranks_[0], letter, use);
    return {};
  }
  std::vector<std::string> letters{letter};
  for (int64_t member = 1; member < size(); ++member)
    letters.push_back(receive_letter(*this, ranks_[member], use));
  return letters;
}

std::string Group::deal_letters(const std::vector<std::string>& letters,
                                const std::string& use) const {
  if (own_index_ > 0) return receive_letter(*this, ranks_[0], use);
  for (int64_t member = 1; member < size(); ++member)
    send_letter(*this, ranks_[member], letters.at(member), use);
  return letters.at(0);
}

std::vector<Wait> Group::start_transfers(const std::vector<PointToPoint>& transfers,
                                         bool as_batch) const {
  std::vector<Wait> waits;
  if (transfers.empty()) return waits;
  Requests requests;
  const WaitLedger::Entry entry;
  monitor_.watch(transfers[0].text,
                 [&] { requests = transport_.start_transfers(transfers, as_batch); });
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
  if (size() > 1) transport_.abort(ranks_[own_index_]);
}

}  // namespace shardwright
