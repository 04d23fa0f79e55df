#pragma once

#include <chrono>
#include <string>

namespace c10d {
class Store;
}

namespace shardwright {

// Gives all ranks one prefix for the job's store, which no earlier attempt has used.
std::string agree_on_prefix(c10d::Store& store, int rank, int rank_count,
                            std::chrono::milliseconds timeout);

}  // namespace shardwright
