// Gathering some of a unit's weights in 8 bits.
//
// Each rank scales its own run of a weight, so no rank waits for another's largest value. A scale
// is a power of two, which leaves the rounding of all but the smallest values as it would be under
// any other.

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/sharding/unit.h"

namespace shardwright {
namespace {

// Runs begin at multiples of this. One that is rounded begins with as many bytes for its scale.
constexpr int64_t kRunAlignment = 16;

// The part of one parameter that one member holds.
struct PackedRun {
  int64_t member;
  Range elements;
  bool is_rounded;
  // In the member's message.
  int64_t first_byte;
};

at::Tensor scale_in(const at::Tensor& message, const PackedRun& run) {
  return message.narrow(0, run.first_byte, sizeof(float)).view(at::kFloat);
}

at::Tensor values_in(const at::Tensor& message, const PackedRun& run, at::ScalarType type) {
  const int64_t bytes = run.elements.size() * static_cast<int64_t>(at::elementSize(type));
  return message.narrow(0, run.first_byte + (run.is_rounded ? kRunAlignment : 0), bytes).view(type);
}

// It has a dimension, so that 16-bit values are multiplied and divided by it as floats.
at::Tensor float8_scale_for(const at::Tensor& values, at::ScalarType type) {
  const double limit = type == at::kFloat8_e4m3fn ? 448 : 240;
  const at::Tensor largest = values.abs().max().to(at::kFloat).clamp_min(1e-12);
  return largest.reciprocal().mul(limit).log2().floor().exp2().view({1});
}

}  // namespace

bool Unit::can_round_gather() const {
  return float8_type && is_shared() && !options_.stays_gathered && !options_.offloads &&
         !custom_gather;
}

Wait Unit::start_float8_gather(at::ScalarType rounded_type) {
  const at::ScalarType type = gathered_.scalar_type();
  std::vector<PackedRun> runs;
  // Messages of one length make the backend's own all-gather.
  int64_t length = 0;
  for (int64_t member = 0; member < std::ssize(pieces_); ++member) {
    int64_t end = 0;
    for (size_t index = 0; index < parameters_.size(); ++index) {
      const Range& whole = parameters_[index].whole;
      const Range held{std::max(whole.begin, pieces_[member].begin),
                       std::min(whole.end, pieces_[member].end)};
      if (held.begin >= held.end) continue;
      runs.push_back({member, held, float8_parameters.at(index), end});
      end += runs.back().is_rounded ? kRunAlignment + held.size()
                                    : held.size() * gathered_.element_size();
      end = (end + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
    }
    length = std::max(length, end);
  }
  const at::Tensor bytes =
      new_buffer({length * std::ssize(pieces_)}, gathered_.options().dtype(at::kByte));
  const at::Tensor messages = bytes.view({std::ssize(pieces_), length});
  const int64_t own_begin = pieces_[shards_.own_index()].begin;
  for (const PackedRun& run : runs) {
    if (std::cmp_not_equal(run.member, shards_.own_index())) continue;
    const at::Tensor message = messages[run.member];
    // A product would round the weight that it is given, which is of the compute type.
    const at::Tensor values =
        shard_.narrow(0, run.elements.begin - own_begin, run.elements.size()).to(type);
    if (run.is_rounded) {
      const at::Tensor scale = scale_in(message, run).copy_(float8_scale_for(values, rounded_type));
      values_in(message, run, rounded_type).copy_(values.mul(scale));
    } else {
      values_in(message, run, type).copy_(values);
    }
  }
  std::vector<Range> places(pieces_.size());
  for (int64_t member = 0; member < std::ssize(places); ++member)
    places[member] = {member * length, (member + 1) * length};
  return [this, runs, messages, type, rounded_type, wait = shards_.start_gather(bytes, places)] {
    wait();
    for (const PackedRun& run : runs) {
      const at::Tensor message = messages[run.member];
      const at::Tensor target = gathered_.slice(0, run.elements.begin, run.elements.end);
      if (run.is_rounded) {
        target.copy_(values_in(message, run, rounded_type)).div_(scale_in(message, run));
      } else {
        target.copy_(values_in(message, run, type));
      }
    }
  };
}

}  // namespace shardwright
