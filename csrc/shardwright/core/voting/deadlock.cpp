#include "shardwright/core/voting/deadlock.h"

#include <algorithm>
#include <set>
#include <sstream>
#include <tuple>

namespace shardwright {
namespace {

using CallKey = std::tuple<uint64_t, int64_t, int>;

CallKey key_of_call(const AwaitedCall& call) { return {call.channel, call.number, call.tag}; }

// Adds the calls for which this one's late members wait. Returns false if it can never end.
bool find_earlier_calls(const AwaitedCall& call, const std::vector<RankProgress>& ranks,
                        std::set<CallKey>& earlier) {
  for (const RankRun& run : call.members) {
    for (int index = 0; index < run.count; ++index) {
      const RankProgress& member = ranks.at(run.first + index * run.stride);
      const auto found = member.started.find(call.channel);
      const StartedCalls started = found != member.started.end() ? found->second : StartedCalls{};
      const int64_t kept = std::ssize(started.tags);
      if (started.count < call.number) {
        if (member.has_finished) return false;
        for (const AwaitedCall& other : member.awaited) earlier.insert(key_of_call(other));
      } else if (started.count - call.number < kept &&
                 started.tags[call.number % kept] != call.tag) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

int64_t StartedCalls::add(int tag) {
  tags[++count % std::ssize(tags)] = tag;
  return count;
}

std::vector<RankRun> as_rank_runs(const std::vector<int>& ranks) {
  std::vector<RankRun> runs;
  for (const int rank : ranks) {
    if (!runs.empty() && runs.back().count == 1) runs.back().stride = rank - runs.back().first;
    if (!runs.empty() && rank == runs.back().first + runs.back().count * runs.back().stride) {
      ++runs.back().count;
    } else {
      runs.push_back({rank, 0, 1});
    }
  }
  return runs;
}

std::string encode_progress(const RankProgress& progress) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << progress.has_finished << ' ' << progress.started.size() << ' ' << progress.awaited.size();
  for (const auto& [channel, started] : progress.started) {
    text << ' ' << channel << ' ' << started.count;
    for (const int tag : started.tags) text << ' ' << tag;
  }
  for (const AwaitedCall& call : progress.awaited) {
    text << ' ' << call.channel << ' ' << call.number << ' ' << call.tag << ' '
         << call.members.size();
    for (const RankRun& run : call.members)
      text << ' ' << run.first << ' ' << run.stride << ' ' << run.count;
  }
  return text.str();
}

RankProgress decode_progress(std::string_view text) {
  std::istringstream fields{std::string(text)};
  fields.imbue(std::locale::classic());
  RankProgress progress;
  size_t channel_count = 0;
  size_t awaited_count = 0;
  fields >> progress.has_finished >> channel_count >> awaited_count;
  for (size_t index = 0; index < channel_count; ++index) {
    uint64_t channel = 0;
    fields >> channel;
    StartedCalls& started = progress.started[channel];
    fields >> started.count;
    for (int& tag : started.tags) fields >> tag;
  }
  progress.awaited.resize(awaited_count);
  for (AwaitedCall& call : progress.awaited) {
    size_t run_count = 0;
    fields >> call.channel >> call.number >> call.tag >> run_count;
    call.members.resize(run_count);
    for (RankRun& run : call.members) fields >> run.first >> run.stride >> run.count;
  }
  return progress;
}

bool is_deadlock(const std::vector<RankProgress>& ranks) {
  // For each awaited call, those that must end before it can.
  std::map<CallKey, std::set<CallKey>> blocked;
  for (const RankProgress& rank : ranks) {
    for (const AwaitedCall& call : rank.awaited) {
      const auto [entry, is_new] = blocked.try_emplace(key_of_call(call));
      if (is_new && !find_earlier_calls(call, ranks, entry->second)) return true;
    }
  }
  const auto is_blocked = [&](const CallKey& call) { return blocked.contains(call); };
  const auto can_end = [&](const auto& call) {
    return std::ranges::none_of(call.second, is_blocked);
  };
  while (std::erase_if(blocked, can_end) > 0) {
  }
  return !blocked.empty();
}

}  // namespace shardwright
