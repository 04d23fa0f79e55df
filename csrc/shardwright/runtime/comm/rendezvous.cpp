#include "shardwright/runtime/comm/rendezvous.h"

#include <numeric>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwright/core/error.h"
#include "shardwright/core/layout/mesh.h"

namespace shardwright {

// torchrun's restart count differs between hosts, so each rank asks the first under a name that it
// has just made up.
std::string agree_on_prefix(c10d::Store& store, int rank, int rank_count,
                            std::chrono::milliseconds timeout) {
  const auto key = [](const auto&... pieces) {
    return concatenate("shardwright-join/", pieces...);
  };
  std::random_device entropy;
  std::string own = concatenate(std::hex, std::uniform_int_distribution<uint64_t>()(entropy));
  if (rank > 0) {
    store.set(key("asks/", rank), own);
    std::string prefix = store.get_to_str(key("answers/", own));
    store.set(key("knows/", prefix, "/", rank), "");
    return prefix;
  }
  std::vector<int> waiting(rank_count - 1);
  std::iota(waiting.begin(), waiting.end(), 1);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (true) {
    std::erase_if(waiting,
                  [&](int other) { return store.check({key("knows/", own, "/", other)}); });
    if (waiting.empty()) return own;
    TORCH_CHECK_WITH(DistStoreError, std::chrono::steady_clock::now() < deadline, "ranks ",
                     describe_ranks(waiting), " did not join the job within ",
                     timeout.count() / 1000, " seconds");
    for (const int other : waiting) {
      if (store.check({key("asks/", other)}))
        store.set(key("answers/", store.get_to_str(key("asks/", other))), own);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace shardwright
