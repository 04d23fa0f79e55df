#include "shardwright/runtime/comm/rendezvous.h"

#include <numeric>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwright/core/error.h"
#include "shardwright/core/layout/mesh.h"

namespace shardwright {

// torchrun's restart count differs between hosts, so each rank asks under a name that it has just
// made up. It asks its parent in a tree, so that no rank has to answer many.
std::string agree_on_prefix(c10d::Store& store, int rank, int rank_count,
                            std::chrono::milliseconds timeout) {
  constexpr int64_t kChildCount = 32;
  const auto key = [](const auto&... parts) { return concatenate("shardwright-join/", parts...); };
  std::random_device entropy;
  std::string prefix = concatenate(std::hex, std::uniform_int_distribution<uint64_t>()(entropy));
  if (rank > 0) {
    store.set(key("asks/", rank), prefix);
    prefix = store.get_to_str(key("answers/", prefix));
    store.set(key("knows/", prefix, "/", rank), "");
  }
  std::vector<int> waiting(
      std::clamp<int64_t>(rank_count - 1 - rank * kChildCount, 0, kChildCount));
  std::iota(waiting.begin(), waiting.end(), rank * kChildCount + 1);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (true) {
    std::erase_if(waiting,
                  [&](int child) { return store.check({key("knows/", prefix, "/", child)}); });
    if (waiting.empty()) return prefix;
    TORCH_CHECK_WITH(DistStoreError, std::chrono::steady_clock::now() < deadline, "ranks ",
                     describe_ranks(waiting), " did not join the job within ",
                     timeout.count() / 1000, " seconds");
    for (const int child : waiting) {
      if (store.check({key("asks/", child)}))
        store.set(key("answers/", store.get_to_str(key("asks/", child))), prefix);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace shardwright
