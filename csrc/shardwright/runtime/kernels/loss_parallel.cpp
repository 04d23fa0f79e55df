#include "shardwright/runtime/kernels/loss_parallel.h"

#include <algorithm>
#include <atomic>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

std::atomic<LossParallelSource> state_source = nullptr;
thread_local LabelCounter* current_counter = nullptr;

// Whether classes split over `parts` stay within the slices of `mesh` that `expected` is one of.
bool lies_within(const Parts& parts, const DeviceMesh& mesh, const DeviceMesh& expected) {
  return std::ranges::all_of(mesh.grid().ranks_along(parts, mesh.coordinate()),
                             [&](int rank) { return expected.grid().index_of(rank).has_value(); });
}

}  // namespace

void set_loss_parallel_source(LossParallelSource source) { state_source = source; }

LossParallelState current_loss_parallel() {
  const LossParallelSource source = state_source;
  return source != nullptr ? source() : LossParallelState{};
}

std::string check_class_split(const Layout& logits, const DeviceMesh& mesh,
                              const LossParallelState& state) {
  const size_t class_dim = logits.shape().size() == 1 ? 0 : 1;
  const Parts parts = parts_of(logits.dims()[class_dim]);
  const Mesh& expected = (state.mesh != nullptr ? *state.mesh : mesh).grid();
  // A split over one rank cannot be told from no split.
  if (parts.empty() ? std::ranges::count(expected.shape(), 1) > 0
                    : state.mesh == nullptr || lies_within(parts, mesh, *state.mesh)) {
    return "";
  }
  return concatenate("loss_parallel expects the classes (dimension ", class_dim,
                     ") to be split over the ", to_string(expected), ", but the logits lie as ",
                     to_string(logits, mesh.grid()), " on the ", to_string(mesh.grid()), ".");
}

LabelCounter::LabelCounter() : previous_(std::exchange(current_counter, this)) {}
LabelCounter::~LabelCounter() { current_counter = previous_; }
LabelCounter* LabelCounter::current() { return current_counter; }

}  // namespace shardwright
