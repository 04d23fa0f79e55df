#pragma once

#include <optional>
#include <set>

#include "shardwright/core/step/lowering.h"

namespace shardwright {

// Learns from a model's steps which units its passes need, so that later steps can follow a program
// and need not negotiate. Ranks that share units learn the same from the same joined flags.
class KnownPaths {
 public:
  static constexpr size_t kFlagCount = 17;

  // Null until all ranks have taken the same paths in a step.
  const StagePaths* paths() const { return paths_ ? &*paths_ : nullptr; }

  void begin_step();
  void note_pass(const Action& action, std::vector<UnitList> visits, UnitList kept);
  // Paths that some rank has had to leave are never followed again.
  void note_leaving() { has_left_ = true; }
  // Returns a hash of this step's paths and its complement, which overlap once ranks that differ
  // have joined them. The last flag says whether this rank has left its paths.
  std::vector<uint8_t> flags() const;
  void end_step(const std::vector<uint8_t>& joined_flags);

 private:
  std::optional<StagePaths> paths_;
  std::set<uint64_t> left_;

  StagePaths taken_;
  // The stages and directions in `taken_`.
  std::set<std::pair<int, bool>> seen_;
  bool do_passes_differ_ = false;
  bool has_left_ = false;
};

}  // namespace shardwright
