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

// Returns the stretches from the first that reaches past `element`.
std::span<const Stretch> stretches_from(const SumRequest& request, int64_t element) {
  const auto has_ended = [&](const Stretch& stretch) { return stretch.range.end <= element; };
  return {std::ranges::partition_point(request.stretches, has_ended), request.stretches.end()};
}

void copy_terms(const SumRequest& request, Range part, std::byte* target) {
  const size_t width = width_of(request.element);
  if (request.input != nullptr) {
    std::copy_n(request.input + part.begin * width, part.size() * width, target);
    return;
  }
  const auto place = [&](int64_t element) { return target + (element - part.begin) * width; };
  int64_t end = part.begin;
  for (const auto& [range, data, is_narrow] : stretches_from(request, part.begin)) {
    if (range.begin >= part.end) break;
    const int64_t begin = std::max(range.begin, part.begin);
    std::fill(place(end), place(begin), std::byte{});
    end = std::min(range.end, part.end);
    const int64_t skipped = begin - range.begin;
    if (is_narrow) {
      widen_to_float(data + skipped * width_of(Element::kBFloat16), place(begin), end - begin);
    } else {
      std::copy_n(data + skipped * width, (end - begin) * width, place(begin));
    }
  }
  std::fill(place(end), place(part.end), std::byte{});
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
  for (int adder = 0; adder < board_.member_count(); ++adder) {
    if (adder == own_) continue;
    copy_terms(job.request, part_of(job, adder, round), place_of(job, own_, adder, round));
    if (job.method == Method::kWhole) break;
  }
  seat.stamps[round % kSlotCount].store(job.stamp, std::memory_order_relaxed);
  seat.staged = round + 1;
  return true;
}

const std::byte* Summation::own_terms_of(const SumRequest& request, Range part) {
  const size_t width = width_of(request.element);
  if (request.input != nullptr) return request.input + part.begin * width;
  if (const std::span rest = stretches_from(request, part.begin); !rest.empty()) {
    const auto& [range, data, is_narrow] = rest.front();
    if (!is_narrow && range.begin <= part.begin && part.end <= range.end)
      return data + (part.begin - range.begin) * width;
  }
  own_terms_.resize(board_.slot_size());
  copy_terms(request, part, own_terms_.data());
  return own_terms_.data();
}

// The sum is rounded to bf16 first, as any other backend would round it.
void Summation::add_widened(const SumRequest& request, std::byte* total, size_t count) {
  narrow_total_.resize(board_.slot_size());
  wide_total_.resize(2 * board_.slot_size());
  add_in_order(request.element, terms_, narrow_total_.data(), count);
  widen_to_float(narrow_total_.data(), request.adds_to_output ? wide_total_.data() : total, count);
  if (!request.adds_to_output) return;
  terms_ = {wide_total_.data(), total};
  add_in_order(Element::kFloat, terms_, total, count);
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
    terms_.push_back(member == own_ ? own_terms_of(request, part)
                                    : place_of(job, member, own_, round));
  }
  const int64_t first = job.method == Method::kScatter ? request.pieces[own_].begin : 0;
  std::byte* total =
      request.output + (part.begin - first) * (request.widens_output ? sizeof(float) : width);
  if (request.widens_output) {
    add_widened(request, total, part.size());
  } else {
    if (request.adds_to_output) terms_.push_back(total);
    add_in_order(request.element, terms_, total, part.size());
  }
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
