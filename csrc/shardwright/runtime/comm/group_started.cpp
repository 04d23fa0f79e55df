// Collectives that go on while the caller computes. They work in place.

#include <ATen/Functions.h>
#include <c10/core/StreamGuard.h>

#include "shardwright/runtime/comm/group.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {
namespace {

at::Tensor piece_of(const at::Tensor& buffer, Range range) {
  return buffer.slice(0, range.begin, range.end);
}

bool are_equal_and_in_order(const std::vector<Range>& pieces) {
  int64_t index = 0;
  return std::ranges::all_of(pieces, [&](const Range& piece) {
    return piece.size() == pieces[0].size() && piece.begin == index++ * piece.size();
  });
}

}  // namespace

Wait Group::keep_going(Call call, const std::function<Requests()>& start, Wait afterwards) const {
  Requests requests;
  const ProfileRange range(call.kind, "(start)");
  const WaitLedger::Entry entry;
  // Even starting fails if a peer has died.
  monitor_.watch(call.text, [&] { requests = start(); });
  return limiter_.note_started(this, is_within_host_,
                               [this, call = std::move(call), requests = std::move(requests),
                                afterwards = std::move(afterwards)] {
                                 complete(call, [&] { return requests; });
                                 if (afterwards) afterwards();
                               });
}

Requests Group::request_sum(const Call& call, const at::Tensor& tensor) const {
  Requests requests;
  requests.push_back(transport_->has_shared_sums(tensor)
                         ? transport_->start_shared_sum(tensor, tensor, {}, call.tag)
                         : transport_->start_sum(tensor));
  return requests;
}

void Group::sum(const at::Tensor& tensor) const {
  if (size() == 1 || tensor.numel() == 0 || tensor.is_meta()) return;
  const Call call = begin("all_reduce", tensor, tensor.numel(), tensor.numel());
  const auto start = [&] { return request_sum(call, tensor); };
  complete(call, std::cref(start));
}

Wait Group::start_sum(const at::Tensor& tensor) const {
  if (size() == 1 || tensor.numel() == 0 || tensor.is_meta()) return [] {};
  const Call call = begin("all_reduce", tensor, tensor.numel(), tensor.numel());
  return keep_going(call, [&] { return request_sum(call, tensor); });
}

Wait Group::start_gather(const at::Tensor& buffer, const std::vector<Range>& pieces,
                         const std::optional<c10::Stream>& after) const {
  if (size() == 1 || buffer.numel() == 0) return [] {};
  const Call call = begin("all_gather", buffer, buffer.numel(), buffer.numel());
  const at::Tensor own = piece_of(buffer, pieces[own_index_]);
  if (!prefers_messages(call.device) && are_equal_and_in_order(pieces)) {
    return keep_going(call, [&] {
      const c10::OptionalStreamGuard guard(after);
      return Requests{transport_->start_all_gather(buffer, own)};
    });
  }
  std::vector<Message> sent;
  std::vector<Message> received;
  for (int64_t member = 0; member < size(); ++member) {
    if (member == own_index_) continue;
    add_message(sent, ranks_[member], own);
    add_message(received, ranks_[member], piece_of(buffer, pieces[member]));
  }
  return keep_going(call, [&] {
    const c10::OptionalStreamGuard guard(after);
    return transport_->start_messages(sent, received, call.device, call.tag);
  });
}

Group::Rounds Group::begin_rounds(const char* kind, const at::Tensor& whole) const {
  return [this, call = begin(kind, whole, whole.numel(), whole.numel())](const Message& sent,
                                                                         const Message& received) {
    return keep_going(call, [&] {
      return transport_->start_messages({sent}, {received}, call.device, call.tag);
    });
  };
}

int64_t Group::scratch_for_scatter(const std::vector<Range>& pieces, const at::Tensor& like) const {
  const bool is_in_place = transport_->has_shared_sums(like) ||
                           (!prefers_messages(like.device()) && are_equal_and_in_order(pieces));
  return is_in_place ? 0 : (size() - 1) * pieces[own_index_].size();
}

Wait Group::start_scatter_sum(const LooseTerms& terms, const std::vector<Range>& pieces,
                              const at::Tensor& total, bool adds_to_total) const {
  const int64_t count = std::ranges::max(pieces, {}, &Range::end).end;
  const Call call = begin("reduce_scatter", total.new_empty({0}, terms.type), count, count);
  return keep_going(call, [&] {
    return Requests{transport_->start_loose_sum(terms, total, adds_to_total, pieces, call.tag)};
  });
}

Wait Group::start_scatter_sum(const at::Tensor& buffer, const std::vector<Range>& pieces,
                              const at::Tensor& scratch, const at::Tensor& total) const {
  const at::Tensor own = piece_of(buffer, pieces[own_index_]);
  if (size() == 1 || buffer.numel() == 0) return [own, total] { total.copy_(own); };
  const Call call = begin("reduce_scatter", buffer, buffer.numel(), buffer.numel());
  if (transport_->has_shared_sums(buffer)) {
    return keep_going(call, [&] {
      return Requests{transport_->start_shared_sum(buffer, total, pieces, call.tag)};
    });
  }
  if (!prefers_messages(call.device) && are_equal_and_in_order(pieces)) {
    return keep_going(call,
                      [&] { return Requests{transport_->start_reduce_scatter(total, buffer)}; });
  }
  std::vector<Message> sent;
  std::vector<Message> received;
  for (int64_t member = 0; member < size(); ++member) {
    if (member == own_index_) continue;
    add_message(sent, ranks_[member], piece_of(buffer, pieces[member]));
    add_message(received, ranks_[member],
                scratch.narrow(0, std::ssize(received) * own.numel(), own.numel()));
  }
  return keep_going(
      call, [&] { return transport_->start_messages(sent, received, call.device, call.tag); },
      [own, received, sum = total]() mutable {
        for (size_t index = 0; index < received.size(); ++index)
          at::add_out(sum, index == 0 ? own : sum, received[index].data);
      });
}

}  // namespace shardwright
