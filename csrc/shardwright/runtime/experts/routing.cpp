#include "shardwright/runtime/experts/routing.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/purpose.h"

namespace shardwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A move of rows whose transpose is the move back.
struct RowMove : torch::CustomClassHolder {
  using Function = std::function<at::Tensor(const at::Tensor&)>;
  RowMove(Function own_there, Function own_back)
      : there(std::move(own_there)), back(std::move(own_back)) {}

  Function there;
  Function back;
};

struct MovedRows : torch::autograd::Function<MovedRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const c10::intrusive_ptr<RowMove>& move) {
    context->saved_data["move"] = at::IValue::make_capsule(move);
    return move->there(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved = context->saved_data["move"].toCapsule();
    const auto& move = static_cast<const RowMove&>(*saved);
    return {apply(gradients[0], c10::make_intrusive<RowMove>(move.back, move.there)), {}};
  }
};

at::Tensor moved_rows(const at::Tensor& rows, RowMove::Function there, RowMove::Function back) {
  return MovedRows::apply(rows, c10::make_intrusive<RowMove>(std::move(there), std::move(back)));
}

// A permutation's gradient needs neither zeros nor additions, which index_select's would make.
RowMove::Function taking(const at::Tensor& order) {
  return [order](const at::Tensor& rows) { return rows.index_select(0, order); };
}

RowMove::Function putting(const at::Tensor& order) {
  return [order](const at::Tensor& rows) {
    const at::Tensor places =
        at::empty_like(order).index_copy_(0, order, at::arange(order.numel(), order.options()));
    return rows.index_select(0, places);
  };
}

RowMove::Function exchanging(const ExpertOwners& owners, const Shape& sent, const Shape& received) {
  return [owners, sent, received](const at::Tensor& rows) {
    const PurposeScope purpose({"the tokens of experts"});
    at::Tensor result =
        at::empty({std::reduce(received.begin(), received.end()), rows.size(1)}, rows.options());
    const auto going = rows.contiguous().split_with_sizes(sent);
    const auto coming = result.split_with_sizes(received);
    std::vector<Message> outgoing;
    std::vector<Message> incoming;
    for (int other = 0; other < std::ssize(owners.ranks); ++other) {
      if (other == owners.own) continue;
      Group::add_message(outgoing, owners.ranks[other], going[other]);
      Group::add_message(incoming, owners.ranks[other], coming[other]);
    }
    const Wait wait =
        owners.group->start_exchange("all_to_all", outgoing, incoming, going[owners.own]);
    coming[owners.own].copy_(going[owners.own]);
    wait();
    return result;
  };
}

Shape as_shape(const at::Tensor& counts) {
  const at::Tensor own = counts.contiguous();
  return {own.const_data_ptr<int64_t>(), own.const_data_ptr<int64_t>() + own.numel()};
}

}  // namespace

Routing::Routing(const at::Tensor& choices, ExpertOwners owners, const std::string& name)
    : owners_(std::move(owners)), choice_count_(choices.size(1)) {
  const int64_t expert_count = owners_.bounds.back();
  const at::Tensor flat = choices.flatten().to(at::kLong);
  order_ = flat.argsort(/*stable=*/true, 0, false);
  // The last two count what is out of range, so that all owners refuse it together.
  sent_counts_ = at::zeros({expert_count + 2}, flat.options())
                     .index_add_(0, flat.clamp(-1, expert_count).remainder(expert_count + 2),
                                 at::ones_like(flat));
  const at::Tensor all = counts_of_all(name);
  TORCH_CHECK_INDEX(all.slice(1, expert_count).sum().item<int64_t>() == 0, name, " has ",
                    expert_count, " experts, but its router has chosen one outside that range");
  sent_counts_ = all[owners_.own].slice(0, 0, expert_count);
  const at::Tensor coming =
      all.slice(1, owners_.bounds[owners_.own], owners_.bounds[owners_.own + 1]);
  own_counts_ = as_shape(coming.sum(0));
  if (owners_.group == nullptr) return;

  received_ = as_shape(coming.sum(1));
  for (size_t other = 0; other < owners_.ranks.size(); ++other) {
    sent_.push_back(sent_counts_.slice(0, owners_.bounds[other], owners_.bounds[other + 1])
                        .sum()
                        .item<int64_t>());
  }
  if (coming.size(1) < 2) return;
  by_expert_ = at::arange(coming.size(1), flat.options())
                   .repeat(coming.size(0))
                   .repeat_interleave(coming.flatten().to(flat.options(), /*non_blocking=*/true), 0,
                                      std::reduce(received_.begin(), received_.end()))
                   .argsort(/*stable=*/true, 0, false);
}

// By position, on the host.
at::Tensor Routing::counts_of_all(const std::string& name) const {
  if (owners_.group == nullptr) return sent_counts_.cpu().unsqueeze(0);
  const PurposeScope purpose({name});
  const Group& group = *owners_.group;
  const auto mark = static_cast<int64_t>(hash_bytes(0, name) >> 1U);
  const at::Tensor gathered =
      group.all_gather(at::constant_pad_nd(sent_counts_, {0, 1}, mark)).cpu();
  if (!gathered.select(1, -1).eq(mark).all().item<bool>()) {
    TORCH_CHECK(false,
                "replicas that share experts must run the same layers of them, in one order:",
                list_by_rank(group.ranks(), group.gather_texts(name, sent_counts_.device())));
  }
  Shape members;
  for (const int rank : owners_.ranks)
    members.push_back(std::ranges::lower_bound(group.ranks(), rank) - group.ranks().begin());
  return gathered.slice(1, 0, -1).index_select(0, at::tensor(members));
}

at::Tensor Routing::dispatch(const at::Tensor& tokens) const {
  const int64_t count = choice_count_;
  at::Tensor rows =
      moved_rows(tokens, taking(order_.floor_divide(count)),
                 [count, put = putting(order_)](const auto& copies) {
                   return put(copies).unflatten(0, {copies.size(0) / count, count}).sum(1);
                 });
  if (owners_.group == nullptr) return rows;
  rows = moved_rows(rows, exchanging(owners_, sent_, received_),
                    exchanging(owners_, received_, sent_));
  return by_expert_.defined() ? moved_rows(rows, taking(by_expert_), putting(by_expert_)) : rows;
}

at::Tensor Routing::combine(const at::Tensor& rows, const at::Tensor& weights) const {
  at::Tensor own =
      by_expert_.defined() ? moved_rows(rows, putting(by_expert_), taking(by_expert_)) : rows;
  if (owners_.group != nullptr)
    own = moved_rows(own, exchanging(owners_, received_, sent_),
                     exchanging(owners_, sent_, received_));
  own = moved_rows(own, putting(order_), taking(order_));
  return (own.unflatten(0, weights.sizes()) * weights.unsqueeze(-1)).sum(1);
}

}  // namespace shardwright
