#include "shardwright/runtime/kernels/random.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Synchronized.h>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/kernels/seeding.h"

namespace shardwright {
namespace {

int64_t draw(Invocation& call) {
  std::optional<at::Generator> generator;
  if (const auto index = call.index_of("generator")) {
    generator = call.slot(*index).toOptional<at::Generator>();
  }
  // A draw that names its generator is never keyed.
  if (!generator) generator = at::globalContext().defaultGenerator(at::kCPU);
  const auto options = at::dtype(at::kLong).device(generator->device());
  return at::empty({}, options).random_(generator).item<int64_t>();
}

// By their marked seeds. A backward pass may recompute on another thread.
c10::Synchronized<std::unordered_map<uint64_t, std::weak_ptr<MicroBatchRandomness>>> plain_calls;

CounterStream stream_in(MicroBatchRandomness& randomness, uint64_t drawn, at::IntArrayRef shape) {
  const uint64_t key = randomness.key_for(drawn);
  const Range rows = randomness.rows();
  // One number, as for layer drop, is the whole batch's.
  if (shape.empty()) return {key, 0};
  if (shape[0] % rows.size() != 0) return {scramble(key + rows.begin), 0};
  return {key, rows.begin * (element_count(shape) / rows.size())};
}

}  // namespace

std::shared_ptr<MicroBatchRandomness> key_plain_call(uint64_t seed, int64_t rows) {
  auto randomness = std::make_shared<MicroBatchRandomness>(seed, Range{0, rows});
  plain_calls.withLock([&](auto& calls) {
    std::erase_if(calls, [](const auto& entry) { return entry.second.expired(); });
    calls[marked_seed(seed, Seeding::kMicroBatch)] = randomness;
  });
  return randomness;
}

std::shared_ptr<MicroBatchRandomness> plain_call_randomness() {
  if (StepContext::current() != nullptr) return nullptr;
  const uint64_t mark = at::globalContext().defaultGenerator(at::kCPU).current_seed();
  return plain_calls.withLock([&](const auto& calls) {
    const auto found = calls.find(mark);
    return found == calls.end() ? nullptr : found->second.lock();
  });
}

CounterStream draw_stream(Invocation& call, at::IntArrayRef shape) {
  const DeviceMesh& mesh = call.mesh();
  const int64_t drawn = draw(call);
  if (current_seeding() == Seeding::kWhole) return {scramble(drawn), 0};
  if (const StepContext* step = StepContext::current();
      step != nullptr && (step->mesh == &mesh || is_drawing_plain()) && step->randomness != nullptr)
    return stream_in(*step->randomness, drawn, shape);
  if (const auto randomness = plain_call_randomness()) return stream_in(*randomness, drawn, shape);
  // Ranks may have been seeded apart, and replicas must stay equal all the same.
  const at::Tensor agreed = at::full({1}, drawn, at::dtype(at::kLong).device(mesh.device()));
  mesh.group_along(mesh.grid().all_axes()).broadcast(agreed);
  return {scramble(agreed.item<int64_t>()), 0};
}

at::Tensor uniform_shard(Invocation& call, const Decision& decision) {
  const Layout& layout = *decision.outputs[0].layout;
  return counter_uniform(draw_stream(call, layout.shape()), layout, call.mesh().coordinate(),
                         call.operands[0].local.device());
}

void run_with_agreed_seed(Invocation& call) {
  // As for a number in each row, so that micro-batches get different seeds.
  const StepContext* step = StepContext::current();
  const int64_t rows =
      step != nullptr && step->randomness != nullptr ? step->randomness->rows().size() : 1;
  const CounterStream stream = draw_stream(call, rows);
  if (const auto index = call.index_of("generator")) call.slot(*index) = c10::IValue();
  const c10::Device device = call.operands[0].local.device();
  if (device.is_meta()) {
    call.call_operator();
    return;
  }
  // The CPU's generator is seeded in any case, so that the operator is not keyed again.
  at::Generator on_host = at::globalContext().defaultGenerator(at::kCPU);
  at::Generator on_device = at::globalContext().defaultGenerator(device);
  const at::Tensor host_state = on_host.get_state();
  const at::Tensor device_state = on_device.get_state();
  const auto restore = c10::make_scope_exit([&] {
    on_host.set_state(host_state);
    on_device.set_state(device_state);
  });
  const uint64_t seed = stream.start == 0 ? stream.key : scramble(stream.key + stream.start);
  on_host.set_current_seed(seed);
  on_device.set_current_seed(seed);
  call.call_operator();
}

uint64_t MicroBatchRandomness::key_for(uint64_t draw) {
  const auto [entry, is_new] = keys_.try_emplace(draw, scramble(scramble(seed_) + key_count));
  if (is_new) ++key_count;
  return entry->second;
}

}  // namespace shardwright
