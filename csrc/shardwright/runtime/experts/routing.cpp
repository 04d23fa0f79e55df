#include "shardwright/runtime/experts/routing.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/core/sharding/expert_rounds.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/overlap.h"

namespace shardwright {
namespace {

int64_t total_of(const Shape& counts) { return std::reduce(counts.begin(), counts.end()); }

// What one round takes to one owner.
struct RoundShare {
  bool has_whole_experts() const { return owned.size() >= round_count; }

  Range experts() const {
    if (!has_whole_experts()) return owned;
    return {owned.begin + owned.size() * round / round_count,
            owned.begin + owned.size() * (round + 1) / round_count};
  }

  // Of the `count` tokens that a sender has for one of those experts.
  Range tokens(int64_t count) const {
    if (has_whole_experts()) return {0, count};
    return {count * round / round_count, count * (round + 1) / round_count};
  }

  Range owned;
  int64_t round = 0;
  int64_t round_count = 1;
};

// Returns the order by expert of rows that lie by sender, and then by expert, in runs of `counts`.
at::Tensor order_by_expert(const Shape& counts, int64_t expert_count,
                           const at::TensorOptions& options) {
  return at::arange(expert_count, options)
      .repeat(std::ssize(counts) / expert_count)
      .repeat_interleave(at::tensor(counts).to(options, /*non_blocking=*/true), 0, total_of(counts))
      .argsort(/*stable=*/true, 0, false);
}

}  // namespace

Routing::Routing(const at::Tensor& choices, ExpertOwners owners, const std::string& name,
                 int64_t token_bytes)
    : owners_(std::move(owners)) {
  const int64_t expert_count = owners_.bounds.back();
  at::Tensor flat = choices.flatten().to(at::kLong);
  // The router of a rehearsal has made-up weights, whose likings would mean nothing.
  if (owners_.group != nullptr && owners_.group->transport().are_peers_absent())
    flat = at::arange(flat.numel(), flat.options()).remainder(expert_count);
  order_ = flat.argsort(/*stable=*/true, 0, false);
  // The last two count what is out of range, so that all owners refuse it together.
  const at::Tensor own =
      at::zeros({expert_count + 2}, flat.options())
          .index_add_(0, flat.clamp(-1, expert_count).remainder(expert_count + 2),
                      at::ones_like(flat));
  const at::Tensor all = counts_of_all(own, name);
  TORCH_CHECK_INDEX(all.slice(1, expert_count).sum().item<int64_t>() == 0, name, " has ",
                    expert_count, " experts, but its router has chosen one outside that range");
  sent_counts_ = own.slice(0, 0, expert_count);
  plan_rounds(all, owners_.group == nullptr
                       ? 1
                       : expert_round_count(all.sum().item<int64_t>() * token_bytes, expert_count,
                                            std::ssize(owners_.ranks), RowPieces::least_bytes));
}

// By position, on the host.
at::Tensor Routing::counts_of_all(const at::Tensor& own, const std::string& name) const {
  if (owners_.group == nullptr) return own.cpu().unsqueeze(0);
  const PurposeScope purpose({name});
  const Group& group = *owners_.group;
  const auto mark = static_cast<int64_t>(hash_bytes(0, name) >> 1U);
  const at::Tensor gathered = group.all_gather(at::constant_pad_nd(own, {0, 1}, mark)).cpu();
  if (!gathered.select(1, -1).eq(mark).all().item<bool>()) {
    TORCH_CHECK(false,
                "replicas that share experts must run the same layers of them, in one order:",
                list_by_rank(group.ranks(), group.gather_texts(name, own.device())));
  }
  Shape members;
  for (const int rank : owners_.ranks)
    members.push_back(std::ranges::lower_bound(group.ranks(), rank) - group.ranks().begin());
  return gathered.slice(1, 0, -1).index_select(0, at::tensor(members));
}

void Routing::plan_rounds(const at::Tensor& counts, int round_count) {
  const auto count_of = counts.accessor<int64_t, 2>();
  const int own = owners_.own;
  // Where each expert's copies begin in the order of the experts.
  Shape starts{0};
  for (int64_t expert = 0; expert < owners_.bounds.back(); ++expert)
    starts.push_back(starts.back() + count_of[own][expert]);
  std::vector<at::Tensor> runs;
  int64_t all_received = 0;
  for (int index = 0; index < round_count; ++index) {
    const auto share_of = [&](int owner) {
      return RoundShare{{owners_.bounds[owner], owners_.bounds[owner + 1]}, index, round_count};
    };
    const Range here = share_of(own).experts();
    Round round{{owners_.group, owners_.ranks, {}, {}, own}, Shape(here.size())};
    Shape arriving;
    for (int other = 0; other < std::ssize(owners_.ranks); ++other) {
      const Range there = share_of(other).experts();
      int64_t& sent = round.exchange.sent.emplace_back();
      for (int64_t expert = there.begin; expert < there.end; ++expert) {
        const Range tokens = share_of(other).tokens(count_of[own][expert]);
        sent += tokens.size();
        if (!share_of(other).has_whole_experts())
          runs.push_back(order_.narrow(0, starts[expert] + tokens.begin, tokens.size()));
      }
      if (share_of(other).has_whole_experts())
        runs.push_back(order_.narrow(0, starts[there.begin], sent));
      int64_t& received = round.exchange.received.emplace_back();
      for (int64_t expert = here.begin; expert < here.end; ++expert) {
        arriving.push_back(share_of(own).tokens(count_of[other][expert]).size());
        received += arriving.back();
        round.counts[expert - here.begin] += arriving.back();
      }
    }
    if (owners_.group != nullptr && here.size() > 1)
      round.by_expert = order_by_expert(arriving, here.size(), order_.options());
    all_received += total_of(round.counts);
    rounds_.push_back(std::move(round));
  }
  rounds_[0].exchange.recorded_rows = std::max(order_.numel(), all_received);
  if (round_count > 1) order_ = at::cat(runs);
}

std::vector<at::Tensor> Routing::by_round(const at::Tensor& own) const {
  if (std::ssize(rounds_[0].counts) == own.size(0)) return std::vector(rounds_.size(), own);
  Shape sizes;
  for (const Round& round : rounds_) sizes.push_back(std::ssize(round.counts));
  return own.split_with_sizes(sizes);
}

at::Tensor Routing::run_rounds(const at::Tensor& rows, const Experts& experts) const {
  Shape sizes;
  for (const Round& round : rounds_) sizes.push_back(total_of(round.exchange.sent));
  const std::vector<at::Tensor> going =
      rounds_.size() > 1 ? rows.split_with_sizes(sizes) : std::vector{rows};
  std::vector<std::function<at::Tensor()>> arrivals{
      start_row_exchange(going[0], rounds_[0].exchange)};
  std::vector<std::function<at::Tensor()>> returns;
  std::vector<at::Tensor> results;
  // While a round computes, the next one's tokens and the last one's results are on their way.
  for (size_t index = 0; index < rounds_.size(); ++index) {
    const Round& round = rounds_[index];
    if (index + 1 < rounds_.size())
      arrivals.push_back(start_row_exchange(going[index + 1], rounds_[index + 1].exchange));
    at::Tensor own = arrivals[index]();
    if (round.by_expert.defined()) own = permuted_rows(own, round.by_expert);
    own = experts(index, own, round.counts);
    if (round.by_expert.defined()) own = restored_rows(own, round.by_expert);
    returns.push_back(start_row_exchange(own, round.exchange.reversed()));
    if (index > 0) results.push_back(returns[index - 1]());
  }
  results.push_back(returns.back()());
  return results.size() > 1 ? at::cat(results) : results[0];
}

at::Tensor Routing::run(const at::Tensor& tokens, const at::Tensor& weights,
                        const Experts& experts) const {
  at::Tensor rows = repeated_rows(tokens, weights.size(1), order_);
  rows = owners_.group == nullptr ? experts(0, rows, rounds_[0].counts) : run_rounds(rows, experts);
  rows = restored_rows(rows, order_);
  return (rows.unflatten(0, weights.sizes()) * weights.unsqueeze(-1)).sum(1);
}

}  // namespace shardwright
