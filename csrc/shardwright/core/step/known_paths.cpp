#include "shardwright/core/step/known_paths.h"

#include "shardwright/core/shape.h"

namespace shardwright {
namespace {

uint64_t hash_of_paths(const StagePaths& paths) {
  uint64_t hash = 0;
  const auto add = [&](const UnitList& units) {
    hash = mix_hash(hash, units.size());
    for (const int unit : units) hash = mix_hash(hash, unit);
  };
  for (const auto& [stage, path] : paths) {
    hash = mix_hash(mix_hash(hash, stage), path.forward.size());
    for (const UnitList& units : path.forward) add(units);
    add(path.kept);
    for (const UnitList& units : path.backward) add(units);
  }
  return hash;
}

}  // namespace

void KnownPaths::begin_step() {
  taken_.clear();
  seen_.clear();
  do_passes_differ_ = has_left_ = false;
}

void KnownPaths::note_pass(const Action& action, std::vector<UnitList> visits, UnitList kept) {
  if (action.work == Work::kWeightGradient) return;
  const bool is_forward = action.work == Work::kForward;
  StagePath& path = taken_[action.stage];
  std::vector<UnitList>& known = is_forward ? path.forward : path.backward;
  if (!seen_.emplace(action.stage, is_forward).second) {
    do_passes_differ_ = do_passes_differ_ || known != visits;
    return;
  }
  known = std::move(visits);
  if (is_forward) path.kept = std::move(kept);
}

std::vector<uint8_t> KnownPaths::flags() const {
  constexpr size_t kHashBytes = kFlagCount / 2;
  std::vector<uint8_t> flags(kFlagCount, UINT8_MAX);
  flags.back() = has_left_ ? 1 : 0;
  if (do_passes_differ_ || taken_.empty()) return flags;
  const uint64_t hash = hash_of_paths(taken_);
  for (size_t index = 0; index < kHashBytes; ++index) {
    flags[index] = static_cast<uint8_t>(hash >> (8 * index));
    flags[kHashBytes + index] = ~flags[index];
  }
  return flags;
}

void KnownPaths::end_step(const std::vector<uint8_t>& joined_flags) {
  has_left_ = joined_flags.back() != 0;
  if (has_left_ && paths_) {
    left_.insert(hash_of_paths(*paths_));
    paths_.reset();
  }
  // Joining changes a rank's flags unless they are those of all ranks, or all set.
  const bool are_alike = !do_passes_differ_ && !taken_.empty() && joined_flags == flags();
  if (are_alike && !left_.contains(hash_of_paths(taken_))) paths_ = taken_;
}

}  // namespace shardwright
