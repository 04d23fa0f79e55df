#include "shardwright/runtime/kernels/random.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <numbers>

#include "shardwright/runtime/kernels/counter_random.h"

namespace shardwright {
namespace {

// By mesh rather than by thread, because recomputation may run on one of autograd's threads.
struct ActiveMicroBatches {
  std::mutex mutex;
  std::map<const DeviceMesh*, MicroBatchRandomness*> by_mesh;
};

ActiveMicroBatches& active() {
  static auto* const all = new ActiveMicroBatches();
  return *all;
}

int64_t draw(Invocation& call) {
  std::optional<at::Generator> generator;
  if (const auto index = call.index_of("generator")) {
    generator = std::exchange(call.slot(*index), {}).toOptional<at::Generator>();
  }
  const c10::Device device = generator ? generator->device() : at::kCPU;
  return at::empty({}, at::dtype(at::kLong).device(device)).random_(generator).item<int64_t>();
}

// Where in the endless sequence of a key a tensor of this shape begins.
CounterStream stream_for(Invocation& call, at::IntArrayRef shape) {
  const DeviceMesh& mesh = call.mesh();
  const int64_t drawn = draw(call);
  {
    const std::scoped_lock lock(active().mutex);
    if (const auto found = active().by_mesh.find(&mesh); found != active().by_mesh.end()) {
      const uint64_t key = found->second->key_for(drawn);
      const Range rows = found->second->rows();
      if (shape.empty() || shape[0] % rows.size() != 0) return {scramble(key + rows.begin), 0};
      return {key, rows.begin * (element_count(shape) / rows.size())};
    }
  }
  // Ranks may have been seeded apart, and replicas must stay equal all the same.
  const at::Tensor agreed = at::full({1}, drawn, at::dtype(at::kLong).device(mesh.device()));
  mesh.group_along(mesh.grid().all_axes()).broadcast(agreed);
  return {scramble(agreed.item<int64_t>()), 0};
}

// Doubles in (0, 1) for the first result's shard.
at::Tensor uniform_shard(Invocation& call, const Decision& decision) {
  const Layout& layout = *decision.outputs[0].layout;
  return counter_uniform(stream_for(call, layout.shape()), layout, call.mesh().coordinate(),
                         call.operands[0].local.device());
}

at::Tensor below(Invocation& call, const Decision& decision, double probability) {
  TORCH_CHECK(probability >= 0 && probability <= 1,
              "expected a probability between 0 and 1, but got ", probability);
  return uniform_shard(call, decision) < probability;
}

at::Tensor standard_normal(Invocation& call, const Decision& decision) {
  return uniform_shard(call, decision).mul_(2).sub_(1).erfinv_().mul_(std::numbers::sqrt2);
}

// The tensor that an operator fills: its own first operand, or a new one like it.
at::Tensor target_of(Invocation& call) {
  const at::Tensor& shard = call.operands[0].local;
  if (call.info.writes) return shard;
  if (!call.index_of("dtype")) return at::empty_like(shard);
  return at::empty_like(shard, at::TensorOptions()
                                   .dtype(call.argument("dtype").toOptional<at::ScalarType>())
                                   .device(call.argument("device").toOptional<at::Device>()));
}

// `sample` gives real numbers. A complex tensor is rare enough to be made of two draws.
template <typename Sample>
void fill_floating(Invocation& call, double complex_scale, const Sample& sample) {
  const at::Tensor target = target_of(call);
  TORCH_CHECK(target.is_floating_point() || target.is_complex(), call.info.name,
              " needs a floating-point tensor, not ", target.scalar_type());
  const at::Tensor real = sample(target, target.is_complex() ? complex_scale : 1);
  call.set_results(
      target.copy_(target.is_complex() ? at::complex(real, sample(target, complex_scale)) : real));
}

double number_or(Invocation& call, const char* name, double fallback) {
  return call.index_of(name) ? call.argument(name).toDouble() : fallback;
}

void uniform(Invocation& call, const Decision& decision) {
  const double low = number_or(call, "from", 0);
  const double high = number_or(call, "to", 1);
  TORCH_CHECK(low <= high, "uniform_ expects from <= to, but got ", low, " and ", high);
  fill_floating(call, 1, [&](const at::Tensor& target, double /*scale*/) {
    const at::ScalarType type = c10::toRealValueType(target.scalar_type());
    const at::Tensor values = uniform_shard(call, decision).mul_(high - low).add_(low).to(type);
    // Rounding must not reach the end of the half-open range.
    return values.masked_fill_(values >= high, low);
  });
}

void normal(Invocation& call, const Decision& decision) {
  const double mean = number_or(call, "mean", 0);
  const double deviation = number_or(call, "std", 1);
  TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
  fill_floating(call, 1 / std::numbers::sqrt2, [&](const at::Tensor& /*target*/, double scale) {
    return standard_normal(call, decision).mul_(deviation * scale).add_(mean);
  });
}

void bernoulli(Invocation& call, const Decision& decision) {
  const at::Tensor target = target_of(call);
  call.set_results(target.copy_(below(call, decision, call.argument("p").toDouble())));
}

void dropout(Invocation& call, const Decision& decision) {
  const at::Tensor& input = call.operands[0].local;
  const bool trains = call.argument("train").toOptional<bool>().value_or(true);
  const double kept = trains ? 1 - call.argument("p").toDouble() : 1;
  const at::Tensor mask = below(call, decision, kept);
  call.set_results((input * mask).mul_(kept == 0 ? 0 : 1 / kept), mask);
}

}  // namespace

LocalKernel find_random_kernel(const std::string& name) {
  static const std::map<std::string, LocalKernel> kernels{
      {"uniform_.", uniform},       {"rand_like.", uniform},    {"normal_.", normal},
      {"randn_like.", normal},      {"bernoulli.p", bernoulli}, {"bernoulli_.float", bernoulli},
      {"native_dropout.", dropout},
  };
  const auto found = kernels.find(name);
  return found != kernels.end() ? found->second : nullptr;
}

void run_with_agreed_seed(Invocation& call) {
  const CounterStream stream = stream_for(call, {});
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

MicroBatchRandomness::MicroBatchRandomness(const DeviceMesh& mesh, uint64_t seed, Range rows)
    : mesh_(mesh), seed_(seed), rows_(rows) {
  TORCH_CHECK(rows.size() > 0, "a micro-batch needs at least one row");
  const std::scoped_lock lock(active().mutex);
  TORCH_CHECK(active().by_mesh.emplace(&mesh, this).second,
              "forward_backward cannot run inside another forward_backward on the same mesh");
}

MicroBatchRandomness::~MicroBatchRandomness() {
  const std::scoped_lock lock(active().mutex);
  active().by_mesh.erase(&mesh_);
}

uint64_t MicroBatchRandomness::key_for(uint64_t draw) {
  return keys_.try_emplace(draw, scramble(scramble(seed_) + keys_.size())).first->second;
}

}  // namespace shardwright
