#include "shardwright/core/checkpoint/ranks.h"

#include <set>

#include "shardwright/core/checkpoint/folders.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

Outcome agree_or_throw(const CheckpointRanks& ranks, std::string_view use,
                       const std::function<Vote()>& work, bool names_rank) {
  Vote vote;
  try {
    vote = work();
  } catch (const std::exception& error) {
    vote.failure = error.what();
  }
  call_save_probe();
  Outcome outcome = ranks.join_votes(std::move(vote), use);
  if (!outcome.failure) return outcome;
  std::string text = "cannot " + ranks.activity + ": " + *outcome.failure;
  if (names_rank && outcome.failure_count < ranks.count)
    text += concatenate(" (on rank ", outcome.failed_rank, ")");
  throw CheckpointError(text);
}

}  // namespace

Outcome CheckpointRanks::agree(std::string_view use, const std::function<Vote()>& work) const {
  return agree_or_throw(*this, use, work, true);
}

void CheckpointRanks::run(std::string_view use, const std::function<void()>& work) const {
  agree(use, [&] {
    work();
    return Vote{};
  });
}

std::string CheckpointRanks::from_first(std::string_view use,
                                        const std::function<std::string()>& work) const {
  const auto vote = [&] { return Vote{.text = rank == 0 ? work() : ""}; };
  return agree_or_throw(*this, use, vote, false).text;
}

void CheckpointRanks::expect_same_folder(const std::string& folder) const {
  const std::string first = from_first("a checkpoint's folder", [&] { return folder; });
  run("a checkpoint's folder", [&] {
    expect_local_path(folder);
    if (folder != first) fail("all ranks must name the same folder, not ", first, " and ", folder);
  });
}

void CheckpointRanks::expect_weights_used(const std::vector<std::string>& unused,
                                          const std::string& manifest) const {
  constexpr const char* kUse = "a checkpoint's unused weights";
  const std::set<std::string> own(unused.begin(), unused.end());
  const Json suspects = Json::parse(from_first(kUse, [&] { return Json::list_of(own).dump(); }));
  if (suspects.items().empty()) return;
  const Outcome used = agree(kUse, [&] {
    Vote vote;
    for (const Json& name : suspects.items())
      vote.flags.push_back(own.contains(name.string()) ? 0 : 1);
    return vote;
  });
  run(kUse, [&] {
    for (size_t index = 0; index < used.flags.size(); ++index) {
      if (used.flags[index] == 0)
        fail(suspects.item(index).string(), " is in ", manifest, ", but not in the model");
    }
  });
}

}  // namespace shardwright
