#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardwright {

struct CollectiveRecord {
  std::string kind;
  std::vector<int> ranks;
  // The size of the larger of this rank's input and output.
  int64_t bytes = 0;
};

// Hears of every collective that this process starts, on any thread, for as long as it lives.
class CollectiveListener {
 public:
  using Callback = std::function<void(const CollectiveRecord&)>;

  explicit CollectiveListener(Callback callback);
  ~CollectiveListener();
  CollectiveListener(const CollectiveListener&) = delete;
  CollectiveListener& operator=(const CollectiveListener&) = delete;

 private:
  uint64_t id_;
};

// While it lives, what this thread starts is a round of a collective that is announced as a whole.
class RoundOfCollective {
 public:
  RoundOfCollective();
  ~RoundOfCollective();
  RoundOfCollective(const RoundOfCollective&) = delete;
  RoundOfCollective& operator=(const RoundOfCollective&) = delete;
};

void announce_collective(const char* kind, const std::vector<int>& ranks, int64_t bytes);

}  // namespace shardwright
