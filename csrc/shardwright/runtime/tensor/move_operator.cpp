#include "shardwright/runtime/tensor/move_operator.h"

#include <ATen/Functions.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <deque>
#include <map>

#include "shardwright/runtime/comm/record.h"

namespace shardwright {
namespace {

std::atomic<int> recording_count = 0;
thread_local bool is_in_step_operator = false;

// Compiled programs may run at any later time, so entries stay.
struct KnownSteps {
  std::mutex mutex;
  std::map<MoveRecording::Identity, int64_t> numbers;
  // The numbers begin at two, because a compiler makes special cases of zero and one.
  std::deque<MoveRecording::Runner> runners = std::deque<MoveRecording::Runner>(2);
};

KnownSteps& known_steps() {
  static auto* const steps = new KnownSteps();
  return *steps;
}

using ResultAndToken = std::tuple<at::Tensor, at::Tensor>;

ResultAndToken run_known_step(const at::Tensor& shard, const at::Tensor& token, int64_t number,
                              at::IntArrayRef shape) {
  std::unique_lock lock(known_steps().mutex);
  const MoveRecording::Runner& runner = known_steps().runners.at(number);
  lock.unlock();
  is_in_step_operator = true;
  const auto leave = c10::make_scope_exit([] { is_in_step_operator = false; });
  const at::Tensor result = runner(shard.contiguous()).reshape(shape);
  return {result.is_alias_of(shard) ? result.clone() : result, token.new_empty({1})};
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes this signature.
ResultAndToken shapes_of_step(const at::Tensor& shard, const at::Tensor& token,
                              c10::SymInt /*number*/, c10::SymIntArrayRef shape) {
  return {shard.new_empty_symint(shape), token.new_empty({1})};
}

// NOLINTEND(performance-unnecessary-value-param)

auto step_operator() {
  static const auto handle = [] {
    auto* const library = new torch::Library(torch::Library::FRAGMENT, "shardwright", std::nullopt,
                                             __FILE__, __LINE__);
    library->def(
        "run_step(Tensor shard, Tensor token, SymInt number, SymInt[] shape) -> (Tensor, Tensor)");
    library->impl("run_step",
                  torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, run_known_step));
    library->impl("run_step", torch::dispatch(c10::DispatchKey::Meta, shapes_of_step));
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("shardwright::run_step", "")
        .typed<decltype(shapes_of_step)>();
  }();
  return handle;
}

}  // namespace

struct MoveRecording::Listening {
  std::atomic<bool> has_heard = false;
  CollectiveListener listener{[this](const CollectiveRecord& /*record*/) {
    if (!is_in_step_operator) has_heard = true;
  }};
};

MoveRecording::MoveRecording() : listening_(std::make_unique<Listening>()) {
  step_operator();
  ++recording_count;
}

MoveRecording::~MoveRecording() { --recording_count; }

bool MoveRecording::is_active() { return recording_count > 0 && !is_in_step_operator; }

bool MoveRecording::has_missed_calls() const { return listening_->has_heard; }

at::Tensor MoveRecording::run(const Identity& identity, Runner runner, const at::Tensor& shard,
                              at::IntArrayRef result_shape) {
  KnownSteps& steps = known_steps();
  std::unique_lock lock(steps.mutex);
  const auto [entry, is_new] = steps.numbers.try_emplace(identity, steps.runners.size());
  if (is_new) steps.runners.push_back(std::move(runner));
  const int64_t number = entry->second;
  lock.unlock();
  // Whoever records the operator puts the real token in this one's place.
  return std::get<0>(step_operator().call(shard, shard.new_empty({1}), number,
                                          c10::fromIntArrayRefSlow(result_shape)));
}

}  // namespace shardwright
