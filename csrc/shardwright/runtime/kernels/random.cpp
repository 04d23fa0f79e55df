#include "shardwright/runtime/kernels/random.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/ScopeExit.h>

#include "shardwright/runtime/comm/step_context.h"

namespace shardwright {
namespace {

int64_t draw(Invocation& call) {
  std::optional<at::Generator> generator;
  if (const auto index = call.index_of("generator")) {
    generator = call.slot(*index).toOptional<at::Generator>();
  }
  const c10::Device device = generator ? generator->device() : at::kCPU;
  return at::empty({}, at::dtype(at::kLong).device(device)).random_(generator).item<int64_t>();
}

}  // namespace

CounterStream draw_stream(Invocation& call, at::IntArrayRef shape) {
  const DeviceMesh& mesh = call.mesh();
  const int64_t drawn = draw(call);
  if (const StepContext* step = StepContext::current();
      step != nullptr && step->mesh == &mesh && step->randomness != nullptr) {
    const uint64_t key = step->randomness->key_for(drawn);
    const Range rows = step->randomness->rows();
    if (shape.empty() || shape[0] % rows.size() != 0) return {scramble(key + rows.begin), 0};
    return {key, rows.begin * (element_count(shape) / rows.size())};
  }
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
  const CounterStream stream = draw_stream(call, {});
  if (const auto index = call.index_of("generator")) call.slot(*index) = c10::IValue();
  const c10::Device device = call.operands[0].local.device();
  if (device.is_meta()) {
    call.call_operator();
    return;
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor state = generator.get_state();
  const auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
  generator.set_current_seed(stream.key);
  call.call_operator();
}

uint64_t MicroBatchRandomness::key_for(uint64_t draw) {
  const auto [entry, is_new] = keys_.try_emplace(draw, scramble(scramble(seed_) + key_count));
  if (is_new) ++key_count;
  return entry->second;
}

}  // namespace shardwright
