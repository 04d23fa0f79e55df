#include "shardwright/runtime/comm/agreement_tree.h"

#include "shardwright/core/error.h"
#include "shardwright/core/voting/tally.h"
#include "shardwright/core/voting/tree.h"
#include "shardwright/runtime/comm/tags.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {

// One agreement's messages. If `run` throws, this must live until the tree has been aborted,
// because its buffers may still be in use.
class AgreementTree::Round {
 public:
  // A `limit` of zero means the job's time-out.
  Round(const AgreementTree& tree, std::string_view use, std::chrono::milliseconds limit)
      : tree_(tree), key_(hash_bytes(tree.ranks_hash_, use)), limit_(limit) {
    transfers_.reserve(2 * (tree.children_.size() + 1));
  }

  Outcome run(Vote vote) {
    const std::vector<Neighbour>& children = tree_.children_;
    Tally tally(tree_.rank_, key_, std::move(vote));
    // A message leaves only once its receive is posted, so all are posted first.
    for (const Neighbour& child : children) expect(child);
    if (tree_.parent_) expect(*tree_.parent_);
    for (size_t index = 0; index < children.size(); ++index) tally.add_child(receive(index));
    if (tree_.parent_) {
      send(*tree_.parent_, tally.message_to_parent());
      tally.hear_from_parent(receive(children.size()));
    }
    // Other hosts come last among the children, and have the longest way to go.
    for (size_t index = children.size(); index-- > 0;)
      send(children[index], tally.message_to_child(index));
    for (Transfer& transfer : transfers_) finish(transfer);
    return tally.take_outcome();
  }

 private:
  struct Transfer {
    Neighbour peer;
    bool sends = false;
    std::string message;
    Wait wait;
  };

  void start(Transfer& transfer, size_t begin, size_t end) const {
    const auto bytes = std::as_writable_bytes(std::span(transfer.message));
    transfer.wait = transfer.peer.branch->transport().start_bytes(
        transfer.sends, transfer.peer.rank, bytes.subspan(begin, end - begin), agreement_tag(key_),
        limit_);
  }

  static void finish(Transfer& transfer) {
    try {
      if (const Wait wait = std::exchange(transfer.wait, {})) wait();
    } catch (const std::exception& error) {
      throw std::runtime_error(
          concatenate("no answer from rank ", transfer.peer.rank, ": ", error.what()));
    }
  }

  void expect(const Neighbour& peer) {
    transfers_.push_back({peer, false, std::string(kMessageHeadBytes, '\0')});
    start(transfers_.back(), 0, kMessageHeadBytes);
  }

  void pass_rest(Transfer& transfer) const {
    if (transfer.message.size() == kMessageHeadBytes) return;
    finish(transfer);
    start(transfer, kMessageHeadBytes, transfer.message.size());
    finish(transfer);
  }

  std::string receive(size_t index) {
    Transfer& transfer = transfers_[index];
    finish(transfer);
    transfer.message.resize(message_size(transfer.message));
    pass_rest(transfer);
    return std::move(transfer.message);
  }

  void send(const Neighbour& peer, std::string message) {
    transfers_.push_back({peer, true, std::move(message)});
    start(transfers_.back(), 0, kMessageHeadBytes);
    pass_rest(transfers_.back());
    // A long message has left by now, and one copy of it is enough to hold.
    if (!transfers_.back().wait) transfers_.pop_back();
  }

  const AgreementTree& tree_;
  uint64_t key_;
  std::chrono::milliseconds limit_;
  std::vector<Transfer> transfers_;
};

AgreementTree::AgreementTree(Communicator& job, std::vector<int> ranks)
    : rank_(job.rank()), monitor_(job.monitor()) {
  std::ranges::sort(ranks);
  name_ = "ranks " + describe_ranks(ranks);
  if (!std::ranges::binary_search(ranks, rank_) || ranks.front() < 0 ||
      ranks.back() >= job.rank_count() || std::ranges::adjacent_find(ranks) != ranks.end()) {
    fail("rank ", rank_, " of ", job.rank_count(), " cannot agree among ", name_,
         ": they must be different ranks of the job, and include this one");
  }
  ranks_hash_ = hash_bytes(0, name_);
  // All ranks make their branches in one order, which cannot deadlock.
  for (const Branch& branch : tree_branches(ranks, job.network().levels[0].rank_count)) {
    if (job.is_rehearsal() || !std::ranges::binary_search(branch, rank_)) continue;
    const Group* group = branches_.emplace_back(&job.group(branch, true));
    if (branch[0] != rank_) {
      parent_ = {group, branch[0]};
      continue;
    }
    for (const int child : std::span(branch).subspan(1)) children_.push_back({group, child});
  }
  ranks_ = std::move(ranks);
}

Outcome AgreementTree::agree(Vote vote, std::string_view use) const {
  if (branches_.empty()) return Tally(rank_, 0, std::move(vote)).take_outcome();
  const ProfileRange range("agreement");
  const WaitLedger::Entry entry;
  std::string call = "the agreement on ";
  call.append(use).append(" (").append(name_).append(")");
  monitor_.expect_alive();
  Round round(*this, use, {});
  Outcome outcome;
  try {
    const CallMark mark = monitor_.mark(hash_bytes(ranks_hash_, use), ranks_);
    monitor_.watch(call, [&] { outcome = round.run(std::move(vote)); }, {}, mark);
  } catch (const std::exception&) {
    // Only this rank's neighbours can pass the failure on to the rest of the tree.
    abort();
    throw;
  }
  return outcome;
}

bool AgreementTree::meets_within(std::chrono::milliseconds limit) const {
  Round round(*this, "a failure of all ranks", limit);
  try {
    round.run({});
  } catch (const std::exception&) {
    abort();
    return false;
  }
  return true;
}

void AgreementTree::abort() const {
  for (const Group* branch : branches_) branch->abort();
}

}  // namespace shardwright
