#include "shardwright/core/transport/summation.h"

#include <algorithm>

namespace shardwright {
namespace {

// Up to this much from all members together, waiting a second time costs more than reading all.
constexpr size_t kWholeSumBytes = 64U << 10U;

uint64_t stamp_of(const SumRequest& request) {
  uint64_t stamp = mix_hash(mix_hash(1, request.tag), request.count);
  for (const Range& piece : request.pieces)
    stamp = mix_hash(mix_hash(stamp, piece.begin), piece.end);
  return mix_hash(stamp, static_cast<uint64_t>(request.element));
}

}  // namespace

void Summation::start(SumRequest request, Ticket ticket) {
  Job job{.ticket = std::move(ticket), .stamp = stamp_of(request), .first_round = next_round_};
  const int members = board_.member_count();
  const size_t width = width_of(request.element);
  if (!request.pieces.empty()) {
    job.method = Method::kScatter;
  } else if (members == 2 || request.count * width * members <= kWholeSumBytes) {
    request.pieces.assign(members, {0, request.count});
  } else {
    job.method = Method::kScatterAndGather;
    for (int member = 0; member < members; ++member) {
      request.pieces.push_back(
          {request.count * member / members, request.count * (member + 1) / members});
    }
  }
  const size_t lines =
      board_.slot_size() / kCacheLine / (job.method == Method::kWhole ? 1 : members);
  job.stride = static_cast<int64_t>(lines * kCacheLine / width);
  const int64_t longest = std::ranges::max(request.pieces, {}, &Range::size).size();
  // Even an empty sum takes a round, in which the members compare their stamps.
  job.end_round = next_round_ += std::max<int64_t>((longest + job.stride - 1) / job.stride, 1);
  job.request = std::move(request);
  jobs_.push_back(std::move(job));
}

Range Summation::part_of(const Job& job, int adder, uint64_t round) {
  const Range piece = job.request.pieces[adder];
  const int64_t begin = piece.begin + static_cast<int64_t>(round - job.first_round) * job.stride;
  return {std::min(begin, piece.end), std::min(begin + job.stride, piece.end)};
}

std::byte* Summation::place_of(const Job& job, int holder, int adder, uint64_t round) const {
  const int64_t skipped = job.method == Method::kWhole ? 0 : adder * job.stride;
  return board_.slot(holder, round) + skipped * width_of(job.request.element);
}

bool Summation::have_all_reached(std::atomic<uint64_t> Seat::* count, uint64_t round) const {
  for (int member = 0; member < board_.member_count(); ++member) {
    if (board_.seat(member).*count <= round) return false;
  }
  return true;
}

bool Summation::awaits(int member) const {
  if (jobs_.empty()) return false;
  const Job& job = jobs_.front();
  const Seat& seat = board_.seat(member);
  return seat.staged < job.end_round ||
         (job.method == Method::kScatterAndGather && seat.summed < job.end_round);
}

bool Summation::advance() {
  bool has_moved = false;
  while (!jobs_.empty()) {
    const Job& job = jobs_.front();
    // A round of each in turn, so that an input is still in the cache when it is added.
    const bool has_staged = stage(job);
    const bool has_added = add(job);
    if (!gather(job) && !has_added && !has_staged) break;
    has_moved = true;
    if (board_.seat(own_).consumed < job.end_round) continue;
    job.ticket->is_done = true;
    jobs_.pop_front();
  }
  return has_moved;
}

bool Summation::stage(const Job& job) {
  Seat& seat = board_.seat(own_);
  const uint64_t round = seat.staged;
  if (round == job.end_round) return false;
  if (round >= kSlotCount && !have_all_reached(&Seat::consumed, round - kSlotCount)) return false;
  const size_t width = width_of(job.request.element);
  for (int adder = 0; adder < board_.member_count(); ++adder) {
    if (adder == own_) continue;
    const Range part = part_of(job, adder, round);
    std::copy_n(job.request.input + part.begin * width, part.size() * width,
                place_of(job, own_, adder, round));
    if (job.method == Method::kWhole) break;
  }
  seat.stamps[round % kSlotCount].store(job.stamp, std::memory_order_relaxed);
  seat.staged = round + 1;
  return true;
}

bool Summation::add(const Job& job) {
  Seat& seat = board_.seat(own_);
  const uint64_t round = seat.summed;
  if (!have_all_reached(&Seat::staged, round)) return false;
  const SumRequest& request = job.request;
  const size_t width = width_of(request.element);
  const Range part = part_of(job, own_, round);
  terms_.clear();
  for (int member = 0; member < board_.member_count(); ++member) {
    if (board_.seat(member).stamps[round % kSlotCount].load(std::memory_order_relaxed) != job.stamp)
      throw TransportError("another rank is in a different sum");
    terms_.push_back(member == own_ ? request.input + part.begin * width
                                    : place_of(job, member, own_, round));
  }
  const int64_t first = job.method == Method::kScatter ? request.pieces[own_].begin : 0;
  std::byte* total = request.output + (part.begin - first) * width;
  add_in_order(request.element, terms_, total, part.size());
  if (job.method == Method::kScatterAndGather)
    std::copy_n(total, part.size() * width, place_of(job, own_, own_, round));
  seat.summed = round + 1;
  return true;
}

bool Summation::gather(const Job& job) {
  Seat& seat = board_.seat(own_);
  const uint64_t round = seat.consumed;
  if (round == seat.summed) return false;
  if (job.method == Method::kScatterAndGather) {
    if (!have_all_reached(&Seat::summed, round)) return false;
    const size_t width = width_of(job.request.element);
    for (int adder = 0; adder < board_.member_count(); ++adder) {
      if (adder == own_) continue;
      const Range part = part_of(job, adder, round);
      std::copy_n(place_of(job, adder, adder, round), part.size() * width,
                  job.request.output + part.begin * width);
    }
  }
  seat.consumed = round + 1;
  return true;
}

}  // namespace shardwright
