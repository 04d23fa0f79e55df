// How each collective is carried out. group_calls.cpp has how it is announced, checked and awaited.

#include "shardwright/runtime/comm/group.h"

#include <ATen/Functions.h>

#include <numeric>

#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/comm/combine.h"

namespace shardwright {
namespace {

// Up to this much from all peers together, one round of messages beats several smaller ones.
constexpr int64_t kLatencyBoundBytes = 1U << 20U;

bool backend_can(ReduceOp reduce, const at::Tensor& like) {
  const at::ScalarType type = like.scalar_type();
  // HCCL has no sums of doubles.
  if (c10::toRealValueType(type) == at::kDouble && !like.is_cpu() && !like.is_cuda()) return false;
  return (reduce == ReduceOp::kSum || reduce == ReduceOp::kAverage) &&
         (at::isComplexType(type) || type == at::kFloat || type == at::kDouble ||
          type == at::kHalf || type == at::kBFloat16 || type == at::kInt || type == at::kLong);
}

at::Tensor empty_stack(const at::Tensor& tensor, int64_t count) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.insert(shape.begin(), count);
  return new_buffer(shape, tensor.options());
}

int64_t count_in(const std::vector<Message>& messages) {
  int64_t count = 0;
  for (const Message& message : messages) count += message.data.numel();
  return count;
}

}  // namespace

void Group::add_message(std::vector<Message>& messages, int peer, at::Tensor data) {
  if (data.numel() > 0) messages.push_back({peer, std::move(data)});
}

at::Tensor Group::stack_of(const Call& call, const at::Tensor& tensor) const {
  at::Tensor stack = empty_stack(tensor, size());
  if (!prefers_messages(call.device)) {
    complete(call, [&] { return Requests{transport_->start_all_gather(stack, tensor)}; });
    return stack;
  }
  std::vector<Message> sent;
  std::vector<Message> received;
  for (int64_t member = 0; member < size(); ++member) {
    if (member == own_index_) continue;
    sent.push_back({ranks_[member], tensor});
    received.push_back({ranks_[member], stack[member]});
  }
  deliver(call, sent, received);
  stack[own_index_].copy_(tensor);
  return stack;
}

at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  if (size() == 1 || tensor.numel() == 0 || tensor.is_meta())
    return empty_stack(tensor, size()).copy_(tensor);
  return stack_of(begin("all_gather", tensor, tensor.numel(), size() * tensor.numel()), tensor);
}

at::Tensor Group::reduce_pieces(const Call& call, const Pieces& pieces, ReduceOp reduce,
                                const at::Tensor& like) const {
  const int64_t count = pieces.counts[own_index_];
  const bool is_small =
      std::ranges::max(pieces.counts) * (size() - 1) * like.element_size() <= kLatencyBoundBytes;
  std::vector<Message> sent;
  std::vector<Message> received;
  // In round k each rank sends to the one k places on, so no rank is sent two pieces at once.
  const auto add_round = [&](int64_t round, const at::Tensor& buffer) {
    const int64_t next = (own_index_ + round) % size();
    add_message(sent, ranks_[next], pieces.of_member(next));
    add_message(received, ranks_[(own_index_ + size() - round) % size()], buffer);
  };
  if (is_small && size() > 2) {
    const at::Tensor stack = new_buffer({size(), count}, like.options());
    for (int64_t round = 1; round < size(); ++round) {
      add_round(round, stack[(own_index_ + size() - round) % size()]);
    }
    deliver(call, sent, received);
    stack[own_index_].copy_(pieces.of_member(own_index_));
    return finish_reduction(combine_stack(stack, reduce), reduce, size());
  }
  at::Tensor total = new_buffer({count}, like.options());
  at::Tensor buffer = new_buffer({size() > 2 ? count : 0}, like.options());
  for (int64_t round = 1; round < size(); ++round) {
    add_round(round, round == 1 ? total : buffer);
    deliver(call, std::exchange(sent, {}), std::exchange(received, {}));
    if (round > 1) combine_into(total, buffer, reduce);
  }
  buffer.reset();
  combine_into(total, pieces.of_member(own_index_), reduce);
  return finish_reduction(total, reduce, size());
}

at::Tensor Group::sum_in_shared_memory(const Call& call, const at::Tensor& input, at::Tensor output,
                                       const std::vector<Range>& pieces, ReduceOp reduce) const {
  complete(call,
           [&] { return Requests{transport_->start_shared_sum(input, output, pieces, call.tag)}; });
  return finish_reduction(std::move(output), reduce, size());
}

at::Tensor Group::reduce_scatter(const Pieces& pieces, ReduceOp reduce,
                                 const at::Tensor& like) const {
  const int64_t total = std::reduce(pieces.counts.begin(), pieces.counts.end());
  if (size() == 1 || total == 0 || like.is_meta()) return pieces.of_member(own_index_).clone();
  const Call call = begin("reduce_scatter", like, total, total);
  // Messages need no second copy of all pieces, but would round half precision at each term.
  if (transport_->has_shared_sums(like) && backend_can(reduce, like) &&
      (pieces.lie_in_order || (like.element_size() == 2 && size() > 2))) {
    std::vector<Range> ranges;
    int64_t end = 0;
    for (const int64_t count : pieces.counts)
      ranges.push_back({std::exchange(end, end + count), end});
    return sum_in_shared_memory(call, pieces.all(),
                                new_buffer({pieces.counts[own_index_]}, like.options()), ranges,
                                reduce);
  }
  if (prefers_messages(call.device) || !backend_can(reduce, like) ||
      std::ranges::count(pieces.counts, pieces.counts[0]) != size()) {
    return reduce_pieces(call, pieces, reduce, like);
  }
  const at::Tensor own = new_buffer({pieces.counts[0]}, like.options());
  const at::Tensor all = pieces.all();
  complete(call, [&] { return Requests{transport_->start_reduce_scatter(own, all)}; });
  return finish_reduction(own, reduce, size());
}

// A reduce-scatter and an all-gather. Each element is reduced on one rank, so all get the same
// bits.
at::Tensor Group::reduce_in_chunks(const Call& call, const at::Tensor& tensor,
                                   ReduceOp reduce) const {
  const auto chunk_of = [&](const at::Tensor& whole, int64_t member) {
    const Range range = chunk(whole.numel(), static_cast<int>(size()), static_cast<int>(member));
    return whole.view(-1).slice(0, range.begin, range.end);
  };
  Pieces pieces{{}, [&](int64_t member) { return chunk_of(tensor, member); }};
  for (int64_t member = 0; member < size(); ++member)
    pieces.counts.push_back(pieces.of_member(member).numel());
  const at::Tensor own = reduce_pieces(call, pieces, reduce, tensor);
  at::Tensor result = new_buffer(tensor.sizes(), tensor.options());
  std::vector<Message> sent;
  std::vector<Message> received;
  for (int64_t member = 0; member < size(); ++member) {
    if (member == own_index_) continue;
    add_message(sent, ranks_[member], own);
    add_message(received, ranks_[member], chunk_of(result, member));
  }
  deliver(call, sent, received);
  chunk_of(result, own_index_).copy_(own);
  return result;
}

at::Tensor Group::all_reduce(const at::Tensor& tensor, ReduceOp reduce) const {
  if (size() == 1) return tensor;
  if (tensor.numel() == 0 || tensor.is_meta()) return tensor.clone();
  if (!prefers_messages(tensor.device()) && backend_can(reduce, tensor)) {
    const at::Tensor total = tensor.clone();
    start_sum(total)();
    return finish_reduction(total, reduce, size());
  }
  const Call call = begin("all_reduce", tensor, tensor.numel(), tensor.numel());
  if (transport_->has_shared_sums(tensor) && backend_can(reduce, tensor))
    return sum_in_shared_memory(call, tensor, new_buffer(tensor.sizes(), tensor.options()), {},
                                reduce);
  if (size() == 2) {
    // Two ranks send the same bytes either way, but chunks take two rounds and a swap one.
    at::Tensor total = new_buffer(tensor.sizes(), tensor.options());
    const int peer = ranks_[1 - own_index_];
    deliver(call, {{peer, tensor}}, {{peer, total}});
    combine_into(total, tensor, reduce);
    return finish_reduction(total, reduce, size());
  }
  if (tensor.numel() * tensor.element_size() * (size() - 1) > kLatencyBoundBytes) {
    return reduce_in_chunks(call, tensor, reduce);
  }
  return finish_reduction(combine_stack(stack_of(call, tensor), reduce), reduce, size());
}

void Group::exchange(const char* kind, const std::vector<Message>& sent,
                     const std::vector<Message>& received, const at::Tensor& like) const {
  if (size() == 1 || like.is_meta()) return;
  const int64_t largest = std::string_view(kind) == "all_gather"
                              ? like.numel() + count_in(received)
                              : std::max(count_in(sent), count_in(received));
  deliver(begin(kind, like, -1, largest), sent, received);
}

Wait Group::start_exchange(const char* kind, const std::vector<Message>& sent,
                           const std::vector<Message>& received, const at::Tensor& own) const {
  if (size() == 1) return [] {};
  const Call call =
      begin(kind, own, -1, own.numel() + std::max(count_in(sent), count_in(received)));
  return keep_going(
      call, [&] { return transport_->start_messages(sent, received, call.device, call.tag); });
}

void Group::broadcast(const at::Tensor& tensor) const {
  if (size() == 1 || tensor.numel() == 0 || tensor.is_meta()) return;
  const Call call = begin("broadcast", tensor, tensor.numel(), tensor.numel());
  if (!prefers_messages(call.device) || transport_->are_peers_absent()) {
    complete(call, [&] { return Requests{transport_->start_broadcast(tensor)}; });
  } else if (own_index_ > 0) {
    deliver(call, {}, {{ranks_[0], tensor}});
  } else {
    std::vector<Message> sent;
    for (int64_t member = 1; member < size(); ++member) sent.push_back({ranks_[member], tensor});
    deliver(call, sent, {});
  }
}

}  // namespace shardwright
