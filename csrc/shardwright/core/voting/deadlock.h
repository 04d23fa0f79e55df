#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// Tells ranks that wait for each other from ranks that wait for a slow one.
//
// A *channel* is a series of calls that some ranks all make in one order, such as a group's
// collectives. A rank that waits in a call waits for the members that have not started it.

namespace shardwright {

// The calls that one rank has started on a channel.
struct StartedCalls {
  // Counts a call, and returns its number. Members give the same `tag` to the same call.
  int64_t add(int tag);

  int64_t count = 0;
  // Those of the latest calls, by their number modulo the size.
  std::array<int, 8> tags{};
};

// `count` ranks that lie `stride` apart.
struct RankRun {
  int first = 0;
  int stride = 0;
  int count = 0;
};

// Describes ascending ranks in few runs, so that a rank's progress does not grow with the job.
std::vector<RankRun> as_rank_runs(const std::vector<int>& ranks);

struct AwaitedCall {
  uint64_t channel = 0;
  int64_t number = 0;
  int tag = 0;
  std::vector<RankRun> members;
};

// How far a rank has come. One that neither awaits a call nor has finished is taken to be working.
struct RankProgress {
  std::map<uint64_t, StartedCalls> started;
  std::vector<AwaitedCall> awaited;
  bool has_finished = false;
};

std::string encode_progress(const RankProgress& progress);
// An empty text is a working rank's.
RankProgress decode_progress(std::string_view text);

// Returns whether some rank awaits a call that can never end: one that a member has finished
// without, one that a member has made differently, or one of a circle of waits.
//
// The entries, one for each rank of the job, may be of different ages. Ranks that make their calls
// in one order wait only for ranks that are earlier in it, so they never seem to form a circle.
bool is_deadlock(const std::vector<RankProgress>& ranks);

}  // namespace shardwright
