#include "shardwright/runtime/kernels/fused_attention.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

namespace shardwright {
namespace {

// In elements, for widths and strides.
constexpr int64_t kKernelAlignment = 8;
// The efficient kernel keeps the log-sums of this many queries together.
constexpr int64_t kLogSumAlignment = 32;
// Its name for a causal mask that starts at the top left.
constexpr int64_t kCausalMaskType = 1;

bool has_kernel(const char* name, c10::Device device) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").hasKernelForDispatchKey(
      c10::computeDispatchKey({}, {}, device));
}

int64_t kernel_width(const QueryKeyValue& inputs) {
  return round_up(std::max(inputs.query.size(3), inputs.value.size(3)), kKernelAlignment);
}

bool is_aligned_for_kernels(const at::Tensor& tensor) {
  const auto is_multiple = [](int64_t count) { return count % kKernelAlignment == 0; };
  return tensor.stride(3) == 1 && is_multiple(tensor.storage_offset()) &&
         std::ranges::all_of(tensor.strides().slice(0, 3), is_multiple);
}

// As the kernels take it: (rows, tokens, heads, features).
at::Tensor to_kernel(const at::Tensor& tensor, int64_t width) {
  const at::Tensor moved = widened(tensor, width).transpose(1, 2);
  return is_aligned_for_kernels(moved) ? moved : moved.clone(at::MemoryFormat::Contiguous);
}

at::Tensor from_kernel(const at::Tensor& tensor, const at::Tensor& like) {
  const at::Tensor moved = tensor.transpose(1, 2);
  return moved.size(3) == like.size(3) ? moved : moved.slice(3, 0, like.size(3));
}

QueryKeyValue to_kernel(const QueryKeyValue& inputs, FusedKernel kernel) {
  const int64_t width = kernel_width(inputs);
  // Only flash attention shares a KV head among its queries.
  const int64_t repeats =
      kernel == FusedKernel::kFlash ? 1 : inputs.query.size(1) / inputs.key.size(1);
  const auto shared = [&](const at::Tensor& tensor) {
    return to_kernel(repeats == 1 ? tensor : tensor.repeat_interleave(repeats, 1), width);
  };
  return {to_kernel(inputs.query, width), shared(inputs.key), shared(inputs.value)};
}

std::optional<at::Tensor> bias_for_kernel(const at::Tensor& bias, const QueryKeyValue& inputs) {
  if (!bias.defined()) return std::nullopt;
  const int64_t keys = inputs.key.size(2);
  const at::Tensor rows = bias.expand({bias.size(0), bias.size(1), inputs.query.size(2), keys});
  return at::constant_pad_nd(rows, {0, round_up(keys, 2 * kKernelAlignment) - keys})
      .contiguous()
      .slice(3, 0, keys)
      .expand({inputs.query.size(0), inputs.query.size(1), -1, -1});
}

// Without dropout, the kernels do not read the generator's state.
at::Tensor no_generator_state(const at::Tensor& like, FusedKernel kernel) {
  return kernel == FusedKernel::kFlash ? at::empty({2}, like.options().dtype(at::kUInt64))
                                       : at::empty({}, like.options().dtype(at::kLong));
}

// PyTorch's own derivative of this kernel does not pass the window on.
struct EfficientDocuments : torch::autograd::Function<EfficientDocuments> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& offsets, int64_t longest,
                            std::optional<int64_t> window, double scale) {
    const auto results = at::_efficient_attention_forward(
        query, key, value, std::nullopt, offsets, offsets, longest, longest, 0, kCausalMaskType,
        true, scale, std::nullopt, window);
    context->save_for_backward(
        {query, key, value, offsets, std::get<0>(results), std::get<1>(results)});
    context->saved_data = {{"longest", longest}, {"window", window}, {"scale", scale}};
    return std::get<0>(results);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& outer) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const int64_t longest = context->saved_data["longest"].toInt();
    const at::Tensor state = no_generator_state(saved[0], FusedKernel::kEfficient);
    const auto [of_query, of_key, of_value, of_bias] = at::_efficient_attention_backward(
        outer[0].contiguous(), saved[0], saved[1], saved[2], std::nullopt, saved[4], saved[3],
        saved[3], longest, longest, saved[5], 0, state, state, kCausalMaskType, false,
        context->saved_data["scale"].toDouble(), std::nullopt,
        context->saved_data["window"].toOptional<int64_t>());
    return {of_query, of_key, of_value, {}, {}, {}, {}};
  }
};

}  // namespace

std::optional<FusedKernel> fused_kernel_for(const QueryKeyValue& inputs, bool needs_efficient) {
  const c10::Device device = inputs.query.device();
  // ROCm's kernels have the same names, and other rules.
  if (at::globalContext().hasROCM() || !has_kernel("aten::_efficient_attention_forward", device))
    return std::nullopt;
  const c10::impl::ExcludeDispatchKeyGuard unobserved(c10::python_ks);
  // PyTorch knows which GPUs take which dtypes and widths, also in the backward pass.
  const at::AutoGradMode with_gradients(true);
  const at::Tensor sample =
      at::empty({1, 1, kKernelAlignment, kernel_width(inputs)}, inputs.query.options())
          .set_requires_grad(!c10::InferenceMode::is_enabled());
  const auto choice = static_cast<at::SDPBackend>(at::_fused_sdp_choice(sample, sample, sample));
  if (choice == at::SDPBackend::math) return std::nullopt;
  // Where cuDNN's kernel runs, flash attention does too.
  if (choice != at::SDPBackend::efficient_attention && !needs_efficient &&
      at::globalContext().userEnabledFlashSDP())
    return FusedKernel::kFlash;
  if (!at::globalContext().userEnabledMemEfficientSDP()) return std::nullopt;
  return FusedKernel::kEfficient;
}

at::Tensor widened(const at::Tensor& tensor, int64_t width) {
  return tensor.size(3) == width ? tensor
                                 : at::constant_pad_nd(tensor, {0, width - tensor.size(3)});
}

at::ScalarType autocast_type_of(const at::Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) && tensor.scalar_type() != at::kDouble
             ? at::autocast::get_autocast_dtype(device)
             : tensor.scalar_type();
}

QueryKeyValue autocast_inputs(const QueryKeyValue& inputs) {
  const auto cast = [](const at::Tensor& tensor) { return tensor.to(autocast_type_of(tensor)); };
  return {cast(inputs.query), cast(inputs.key), cast(inputs.value)};
}

at::Tensor fused_document_attention(FusedKernel kernel, const QueryKeyValue& inputs,
                                    const DocumentBounds& documents, double scale) {
  const auto [query, key, value] = to_kernel(inputs, kernel);
  const auto& [offsets, longest, window] = documents;
  if (kernel == FusedKernel::kEfficient)
    return from_kernel(
        EfficientDocuments::apply(query, key, value, offsets, longest, window, scale),
        inputs.value);
  const auto results = at::_flash_attention_forward(
      query.squeeze(0), key.squeeze(0), value.squeeze(0), offsets, offsets, longest, longest, 0,
      true, false, scale, window ? std::optional(*window - 1) : std::nullopt,
      window ? std::optional<int64_t>(0) : std::nullopt);
  return from_kernel(std::get<0>(results).unsqueeze(0), inputs.value);
}

at::Tensor fused_dropout_attention(const QueryKeyValue& inputs, const ScoreOptions& options,
                                   double dropout, CounterStream numbers) {
  const auto [query, key, value] = to_kernel(inputs, FusedKernel::kEfficient);
  at::Generator generator = at::globalContext().defaultGenerator(query.device());
  const auto seek = [&](uint64_t seed, uint64_t offset) {
    generator.set_current_seed(seed);
    generator.set_offset(offset);
  };
  const auto restore =
      c10::make_scope_exit([&, seed = generator.current_seed(), offset = generator.get_offset()] {
        seek(seed, offset);
      });
  seek(numbers.key, numbers.start);
  const auto results = at::_efficient_attention_forward(
      query, key, value, bias_for_kernel(options.bias, inputs), std::nullopt, std::nullopt,
      std::nullopt, std::nullopt, dropout, options.is_causal ? kCausalMaskType : 0, true,
      options.scale);
  return from_kernel(std::get<0>(results), inputs.value);
}

Attended fused_partial_attention(FusedKernel kernel, const QueryKeyValue& inputs,
                                 const ScoreOptions& options) {
  const auto [query, key, value] = to_kernel(inputs, kernel);
  if (kernel == FusedKernel::kFlash) {
    const auto results =
        at::_flash_attention_forward(query, key, value, std::nullopt, std::nullopt, query.size(1),
                                     key.size(1), 0, options.is_causal, false, options.scale);
    return {from_kernel(std::get<0>(results), inputs.value), std::get<1>(results)};
  }
  const auto results = at::_efficient_attention_forward(
      query, key, value, bias_for_kernel(options.bias, inputs), std::nullopt, std::nullopt,
      std::nullopt, std::nullopt, 0, options.is_causal ? kCausalMaskType : 0, true, options.scale);
  return {from_kernel(std::get<0>(results), inputs.value),
          std::get<1>(results).slice(2, 0, query.size(1))};
}

QueryKeyValue fused_partial_gradients(FusedKernel kernel, const QueryKeyValue& inputs,
                                      const ScoreOptions& options, const Attended& total,
                                      const at::Tensor& result_gradient) {
  const auto [query, key, value] = to_kernel(inputs, kernel);
  const at::Tensor outer = to_kernel(result_gradient, query.size(3)).contiguous();
  const at::Tensor result = to_kernel(total.result, query.size(3)).contiguous();
  const at::Tensor state = no_generator_state(query, kernel);
  const int64_t queries = query.size(1);
  QueryKeyValue own;
  if (kernel == FusedKernel::kFlash) {
    std::tie(own.query, own.key, own.value) = at::_flash_attention_backward(
        outer, query, key, value, result, total.log_sum.contiguous(), {}, {}, queries, key.size(1),
        0, options.is_causal, state, state, options.scale);
  } else {
    const at::Tensor log_sum = at::constant_pad_nd(
        total.log_sum, {0, round_up(queries, kLogSumAlignment) - queries}, INFINITY);
    std::tie(own.query, own.key, own.value, std::ignore) = at::_efficient_attention_backward(
        outer, query, key, value, bias_for_kernel(options.bias, inputs), result, std::nullopt,
        std::nullopt, queries, key.size(1), log_sum.contiguous(), 0, state, state,
        options.is_causal ? kCausalMaskType : 0, false, options.scale);
  }
  const auto of_shared = [](const at::Tensor& gradient, const at::Tensor& input) {
    at::Tensor each = from_kernel(gradient, input);
    if (each.size(1) == input.size(1)) return each;
    return each.unflatten(1, {input.size(1), -1}).sum(2, false, at::kFloat);
  };
  return {from_kernel(own.query, inputs.query), of_shared(own.key, inputs.key),
          of_shared(own.value, inputs.value)};
}

}  // namespace shardwright
