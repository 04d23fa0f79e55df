// Each distribution as a function of uniform numbers.

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <cmath>
#include <map>
#include <numbers>

#include "shardwright/runtime/kernels/random.h"

namespace shardwright {
namespace {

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

// Has PyTorch check the call's numbers and dtype, on a tensor with nothing to fill.
void check_on_nothing(Invocation& call) {
  torch::jit::Stack stack(&call.slot(0), &call.slot(0) + call.info.argument_count);
  stack[0] = at::empty({0}, call.operands[0].local.options());
  call.info.handle.callBoxed(stack);
}

template <at::Tensor (*kSample)(Invocation&, const Decision&)>
void fill_with(Invocation& call, const Decision& decision) {
  check_on_nothing(call);
  const at::Tensor target = target_of(call);
  call.set_results(target.copy_(kSample(call, decision)));
}

at::Tensor exponential(Invocation& call, const Decision& decision) {
  return uniform_shard(call, decision).log_().div_(-call.argument("lambd").toDouble());
}

at::Tensor cauchy(Invocation& call, const Decision& decision) {
  const at::Tensor standard = uniform_shard(call, decision).sub_(0.5).mul_(std::numbers::pi).tan_();
  return standard.mul_(call.argument("sigma").toDouble()).add_(call.argument("median").toDouble());
}

at::Tensor log_normal(Invocation& call, const Decision& decision) {
  return standard_normal(call, decision)
      .mul_(call.argument("std").toDouble())
      .add_(call.argument("mean").toDouble())
      .exp_();
}

at::Tensor geometric(Invocation& call, const Decision& decision) {
  return uniform_shard(call, decision)
      .log_()
      .div_(std::log1p(-call.argument("p").toDouble()))
      .ceil_();
}

// The largest integer up to which the type holds them all.
int64_t largest_integer(at::ScalarType type) {
  if (type == at::kBool) return 1;
  if (at::isFloatingType(type)) {
    const unsigned digits = type == at::kDouble  ? 53
                            : type == at::kFloat ? 24
                            : type == at::kHalf  ? 11
                                                 : 8;
    return static_cast<int64_t>(uint64_t{1} << digits);
  }
  const size_t bits =
      std::min<size_t>(8 * c10::elementSize(type) - (c10::isSignedType(type) ? 1 : 0), 63);
  return static_cast<int64_t>((uint64_t{1} << bits) - 1);
}

at::Tensor integers(Invocation& call, const Decision& decision) {
  const auto bound = [&](const char* name, const char* other_name) -> std::optional<int64_t> {
    const auto index = call.index_of(name) ? call.index_of(name) : call.index_of(other_name);
    return index ? call.slot(*index).toOptional<int64_t>() : std::nullopt;
  };
  const int64_t low = bound("from", "low").value_or(0);
  const std::optional<int64_t> end = bound("to", "high");
  const int64_t high = end ? *end - 1 : largest_integer(call.operands[0].local.scalar_type());
  const uint64_t span = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  TORCH_CHECK(span <= INT64_MAX, call.info.name,
              " on a distributed tensor takes a range of at most 2**63 integers");
  if (span < UINT32_MAX)
    return uniform_shard(call, decision)
        .mul_(static_cast<double>(span + 1))
        .to(at::kLong)
        .add_(low);
  // One uniform number has too few bits.
  const at::Tensor bits =
      uniform_shard(call, decision).mul_(0x1p31).to(at::kLong).bitwise_left_shift_(32);
  bits.add_(uniform_shard(call, decision).mul_(0x1p32).to(at::kLong));
  return (span == INT64_MAX ? bits : bits.remainder_(static_cast<int64_t>(span + 1))).add_(low);
}

// In these two the numbers are drawn before a rank may refuse its values, since drawing is
// collective.
void bernoulli_of_tensor(Invocation& call, const Decision& decision) {
  const at::Tensor uniform = uniform_shard(call, decision);
  const at::Tensor& chances = call.operands.back().local;
  TORCH_CHECK(chances.is_meta() || ((chances >= 0) & (chances <= 1)).all().item<bool>(),
              "expected probabilities between 0 and 1");
  const at::Tensor target = call.info.writes
                                ? call.operands[0].local
                                : at::empty_like(uniform, call.operands[0].local.options());
  call.set_results(target.copy_(uniform < chances));
}

void normal_of_tensors(Invocation& call, const Decision& decision) {
  const at::Tensor values = standard_normal(call, decision);
  const auto as_tensor = [&](const c10::IValue& value) {
    return value.isTensor() ? value.toTensor() : at::full({}, value.toDouble(), values.options());
  };
  const at::Tensor deviation = as_tensor(call.argument("std"));
  TORCH_CHECK(call.operands[0].local.is_floating_point(), call.info.name,
              " on a distributed tensor takes real floating-point tensors");
  TORCH_CHECK(deviation.is_meta() || (deviation >= 0).all().item<bool>(),
              "normal expects all elements of std >= 0.0");
  call.set_results(values.mul_(deviation)
                       .add_(as_tensor(call.argument("mean")))
                       .to(call.operands[0].local.scalar_type()));
}

}  // namespace

LocalKernel find_random_kernel(const std::string& name) {
  static const std::map<std::string, LocalKernel> kernels{
      {"uniform_.", uniform},
      {"rand_like.", uniform},
      {"rand_like.generator", uniform},
      {"normal_.", normal},
      {"randn_like.", normal},
      {"randn_like.generator", normal},
      {"normal.Tensor_float", normal_of_tensors},
      {"normal.float_Tensor", normal_of_tensors},
      {"normal.Tensor_Tensor", normal_of_tensors},
      {"bernoulli.p", bernoulli},
      {"bernoulli_.float", bernoulli},
      {"bernoulli.", bernoulli_of_tensor},
      {"bernoulli.Tensor", bernoulli_of_tensor},
      {"bernoulli_.Tensor", bernoulli_of_tensor},
      {"exponential_.", fill_with<exponential>},
      {"cauchy_.", fill_with<cauchy>},
      {"log_normal_.", fill_with<log_normal>},
      {"geometric_.", fill_with<geometric>},
      {"random_.", fill_with<integers>},
      {"random_.to", fill_with<integers>},
      {"random_.from", fill_with<integers>},
      {"randint_like.", fill_with<integers>},
      {"randint_like.low_dtype", fill_with<integers>},
      {"randint_like.generator", fill_with<integers>},
      {"randint_like.low_generator_dtype", fill_with<integers>},
      {"native_dropout.", dropout},
  };
  const auto found = kernels.find(name);
  return found != kernels.end() ? found->second : nullptr;
}

}  // namespace shardwright
