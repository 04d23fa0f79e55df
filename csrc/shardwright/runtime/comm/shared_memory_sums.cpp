// Sums through shared memory, on one host and on several.

#include <ATen/Functions.h>

#include "shardwright/core/layout/dim_layout.h"
#include "shardwright/runtime/comm/shared_memory.h"

namespace shardwright {
namespace {

std::optional<Element> element_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return Element::kFloat;
    case at::kDouble:
      return Element::kDouble;
    case at::kBFloat16:
      return Element::kBFloat16;
    case at::kInt:
      return Element::kInt32;
    case at::kLong:
      return Element::kInt64;
    default:
      return std::nullopt;
  }
}

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

}  // namespace

bool SharedMemoryBackend::can_sum(at::ScalarType type) {
  return type == at::kHalf || element_of(type);
}

bool SharedMemoryBackend::can_sum_loosely(at::ScalarType type) const {
  return hosts_.size() == 1 && element_of(type);
}

SharedMemoryBackend::Handle SharedMemoryBackend::sum_loosely(const LooseTerms& terms,
                                                             const at::Tensor& output,
                                                             bool adds_to_output,
                                                             std::vector<Range> pieces, int tag) {
  const int64_t count = std::ranges::max(pieces, {}, &Range::end).end;
  SumRequest request{.element = element_of(terms.type).value_or(Element::kFloat),
                     .count = count,
                     .pieces = std::move(pieces),
                     .output = bytes_of(output),
                     .tag = tag,
                     .adds_to_output = adds_to_output,
                     .widens_output = output.scalar_type() != terms.type};
  std::vector<at::Tensor> tensors{output};
  for (const auto& [begin, term] : terms.tensors) {
    request.stretches.push_back(
        {{begin, begin + term.numel()}, bytes_of(term), term.scalar_type() != terms.type});
    tensors.push_back(term);
  }
  return keep(endpoint_->sum(std::move(request)), std::move(tensors));
}

Ticket SharedMemoryBackend::sum_on_host(const at::Tensor& input, const at::Tensor& output,
                                        std::vector<Range> pieces, int tag) const {
  return endpoint_->sum({element_of(input.scalar_type()).value_or(Element::kFloat), bytes_of(input),
                         input.numel(), std::move(pieces), bytes_of(output), tag});
}

void SharedMemoryBackend::exchange(const std::vector<std::pair<int, at::Tensor>>& sent,
                                   const std::vector<std::pair<int, at::Tensor>>& received,
                                   int tag) {
  std::vector<Ticket> tickets;
  std::vector<Handle> works;
  // Not through `send` and `recv`, which let go of other callers' tensors.
  const auto start = [&](int peer, const at::Tensor& data, bool sends) {
    if (data.numel() == 0) return;
    const std::span memory(bytes_of(data), data.nbytes());
    std::vector tensors{data};
    if (const int neighbour = neighbour_index(peer); neighbour >= 0) {
      tickets.push_back(sends ? endpoint_->send(neighbour, memory, tag)
                              : endpoint_->receive(neighbour, memory, tag));
    } else {
      works.push_back(sends ? gloo_->send(tensors, peer, tag) : gloo_->recv(tensors, peer, tag));
    }
  };
  for (const auto& [peer, data] : received) start(peer, data, false);
  for (const auto& [peer, data] : sent) start(peer, data, true);
  for (const Ticket& ticket : tickets) endpoint_->wait(*ticket, timeout_);
  for (const Handle& work : works) work->wait();
}

// Each host adds up its members' terms. Then each member owns a piece, and on every other host one
// member, its relay, sends it that host's sum of the piece. For an all-reduce the totals go back
// the same way. So a piece crosses each link once, and all members share the traffic.
void SharedMemoryBackend::sum_across_hosts(const at::Tensor& input, const at::Tensor& output,
                                           std::vector<Range> pieces, int tag) {
  const bool gathers = pieces.empty();
  for (int member = 0; gathers && member < size_; ++member)
    pieces.push_back(chunk(input.numel(), size_, member));
  const at::Tensor partial = gathers ? output : at::empty_like(input);
  if (endpoint_) {
    endpoint_->wait(*sum_on_host(input, partial, {}, tag), timeout_);
  } else if (partial.data_ptr() != input.data_ptr()) {
    partial.copy_(input);
  }

  const auto piece = [&](int owner) {
    return partial.slice(0, pieces[owner].begin, pieces[owner].end);
  };
  const auto relay = [](int owner, const std::vector<int>& host) {
    return std::ranges::binary_search(host, owner) ? owner : host[owner % host.size()];
  };
  const std::vector<int>& home = *std::ranges::find_if(
      hosts_, [&](const std::vector<int>& host) { return neighbour_index(host[0]) >= 0; });

  std::vector<std::pair<int, at::Tensor>> relayed;
  for (int owner = 0; owner < size_; ++owner) {
    if (owner != rank_ && relay(owner, home) == rank_) relayed.emplace_back(owner, piece(owner));
  }
  const at::Tensor own = piece(rank_);
  std::vector<std::pair<int, at::Tensor>> others;
  std::vector<const std::byte*> terms;
  for (const std::vector<int>& host : hosts_) {
    if (&host != &home) others.emplace_back(relay(rank_, host), at::empty_like(own));
    terms.push_back(bytes_of(&host == &home ? own : others.back().second));
  }
  exchange(relayed, others, tag);
  add_in_order(element_of(input.scalar_type()).value_or(Element::kFloat), terms,
               bytes_of(gathers ? own : output), own.numel());
  if (!gathers) return;

  for (auto& [peer, data] : others) data = own;
  exchange(others, relayed, tag);
  std::vector<std::pair<int, at::Tensor>> sent;
  std::vector<std::pair<int, at::Tensor>> received;
  for (int owner = 0; owner < size_; ++owner) {
    const int holder = relay(owner, home);
    if (holder != rank_) received.emplace_back(holder, piece(owner));
    for (const int neighbour : home) {
      if (holder == rank_ && neighbour != rank_) sent.emplace_back(neighbour, piece(owner));
    }
  }
  exchange(sent, received, tag);
}

}  // namespace shardwright
