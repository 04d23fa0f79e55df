#include "shardwright/runtime/context/regrouping.h"

#include <ATen/Functions.h>

#include "shardwright/core/context/exchanges.h"

namespace shardwright {
namespace {

at::Tensor cut_out(const at::Tensor& tensor, Range tokens, Range heads) {
  return tensor.slice(0, tokens.begin, tokens.end).slice(2, heads.begin, heads.end);
}

at::Tensor empty_for(const at::Tensor& like, int64_t tokens, Range heads) {
  return at::empty({tokens, like.size(1), heads.size(), like.size(3)}, like.options());
}

}  // namespace

Regrouping::Regrouping(const DeviceMesh& mesh, const Factor& tokens, bool is_zigzag)
    : group_(mesh.group_along(mesh.context().parts())),
      split_(mesh.context()),
      ranks_(mesh.grid().ranks_along(split_.parts(), mesh.coordinate())),
      own_(position_in(split_.parts(), mesh.coordinate())),
      bounds_(tokens.bounds) {
  const size_t ways = split_.head_ways;
  for (int place = 0; place < split_.ring_size(); ++place) {
    runs_.push_back(is_zigzag
                        ? zigzag_runs(tokens.extent, split_.ring_size(), place)
                        : std::vector{Range{bounds_[place * ways], bounds_[(place + 1) * ways]}});
  }
}

Regrouping Regrouping::with_edges(const DeviceMesh& mesh, const Factor& tokens, int64_t reach) {
  Regrouping regrouping(mesh, tokens, false);
  regrouping.split_.head_ways = 1;
  regrouping.reach_ = reach;
  regrouping.runs_.clear();
  for (int position = 0; position < regrouping.split_.size; ++position) {
    const Range all = with_edge(tokens.bounds, position, reach);
    const int64_t own = tokens.bounds[position];
    regrouping.runs_.push_back({{all.begin, own}, {own, all.end}});
  }
  return regrouping;
}

int64_t Regrouping::token_count(int place) const {
  int64_t count = 0;
  for (const Range run : runs_[place]) count += run.size();
  return count;
}

Regrouping::Shared Regrouping::shared_by(int holder, int attender) const {
  const Range held{bounds_[holder], bounds_[holder + 1]};
  Shared shared;
  for (const Range run : runs_[attender / split_.head_ways]) {
    const auto before = [&](int64_t token) {
      return std::clamp<int64_t>(token - run.begin, 0, run.size());
    };
    shared.inside = {shared.inside.begin + before(held.begin),
                     shared.inside.end + before(held.end)};
    if (before(held.end) == before(held.begin)) continue;
    shared.outside.push_back(
        {run.begin + before(held.begin) - held.begin, run.begin + before(held.end) - held.begin});
  }
  return shared;
}

Wait Regrouping::start_exchange(const std::vector<Message>& sent,
                                const std::vector<Message>& received,
                                const at::Tensor& inside) const {
  if (reach_ == 0) return [] {};
  if (reach_) return group_.start_exchange("permute", sent, received, inside.slice(0, 0, 0));
  const Range own = shared_by(own_, own_).inside;
  return group_.start_exchange("all_to_all", sent, received, inside.slice(0, own.begin, own.end));
}

Arriving Regrouping::start_in(const at::Tensor& outside, const std::vector<Range>& heads) const {
  const Range own_heads = heads[own_ % split_.head_ways];
  at::Tensor inside = empty_for(outside, token_count(own_ / split_.head_ways), own_heads);
  std::vector<Message> sent;
  std::vector<Message> received;
  for (int other = 0; other < split_.size; ++other) {
    const Range wanted = heads[other % split_.head_ways];
    const Shared going = shared_by(own_, other);
    const Range coming = shared_by(other, own_).inside;
    const at::Tensor place = inside.slice(0, coming.begin, coming.end);
    const at::Tensor packed =
        other == own_ ? place : empty_for(outside, going.inside.size(), wanted);
    int64_t next = 0;
    for (const Range run : going.outside)
      packed.narrow(0, std::exchange(next, next + run.size()), run.size())
          .copy_(cut_out(outside, run, wanted));
    if (other == own_) continue;
    Group::add_message(sent, ranks_[other], packed);
    Group::add_message(received, ranks_[other], place);
  }
  return [inside, wait = start_exchange(sent, received, inside)] {
    wait();
    return inside;
  };
}

Wait Regrouping::start_out(const at::Tensor& inside, const std::vector<Range>& heads,
                           const at::Tensor& outside) const {
  std::vector<Message> sent;
  std::vector<Message> received;
  // Where each piece goes, and the piece.
  std::vector<std::pair<at::Tensor, at::Tensor>> additions;
  for (int other = 0; other < split_.size; ++other) {
    const Range given = heads[other % split_.head_ways];
    const Shared coming = shared_by(own_, other);
    const Range going = shared_by(other, own_).inside;
    const at::Tensor leaving = inside.slice(0, going.begin, going.end);
    const at::Tensor packed =
        other == own_ ? leaving : empty_for(inside, coming.inside.size(), given);
    int64_t next = 0;
    for (const Range run : coming.outside) {
      additions.emplace_back(cut_out(outside, run, given),
                             packed.narrow(0, std::exchange(next, next + run.size()), run.size()));
    }
    if (other == own_) continue;
    Group::add_message(sent, ranks_[other], leaving);
    Group::add_message(received, ranks_[other], packed);
  }
  return [additions, wait = start_exchange(sent, received, inside)] {
    wait();
    for (const auto& [place, piece] : additions) place.add_(piece);
  };
}

}  // namespace shardwright
