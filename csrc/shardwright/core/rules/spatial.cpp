// Convolution, pooling and resampling. Their windows cross a shard's edge, so space stays whole.

#include "shardwright/core/error.h"
#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

struct ConvolutionDims {
  Signature signature;
  FactorDims input;
  FactorDims weight;
  FactorDims output;
};

Shape convolved_shape(const Call& call, Shape shape, const Shape& weight) {
  const auto setting = [&](const char* name, size_t dim) {
    const Shape values = required(call.integers(name));
    covered_if(values.size() == 1 || values.size() == shape.size() - 2);
    return values[values.size() == 1 ? 0 : dim - 2];
  };
  for (size_t dim = 2; dim < shape.size(); ++dim) {
    const int64_t reach =
        setting("dilation", dim) * (weight[dim] - 1) + 1 - 2 * setting("padding", dim);
    const int64_t stride = setting("stride", dim);
    covered_if(stride > 0 && (call.flag("transposed") || shape[dim] >= reach));
    shape[dim] = call.flag("transposed")
                     ? (shape[dim] - 1) * stride + reach + setting("output_padding", dim)
                     : (shape[dim] - reach) / stride + 1;
  }
  return shape;
}

// Channels are (group, channel within it). Several groups split as groups, and one by its channels.
ConvolutionDims convolution_dims(const Call& call, const Shape& input, const Shape& weight) {
  const int64_t groups = required(call.integer("groups"));
  covered_if(input.size() == weight.size() && input.size() > 2 && groups > 0 &&
             weight[0] % groups == 0);
  ConvolutionDims dims;
  Signature& signature = dims.signature;
  dims.input = signature.add_dims(input, Splitting::kNever);
  dims.weight = signature.add_dims(weight, Splitting::kNever);
  dims.output = signature.add_dims(convolved_shape(call, input, weight), Splitting::kNever);
  dims.input[0] = dims.output[0] = {signature.add_factor(input[0])};
  const Splitting channels = groups == 1 ? Splitting::kNonEmpty : Splitting::kNever;
  const int group = signature.add_factor(groups, Splitting::kNonEmpty);
  const int first = signature.add_factor(weight[0] / groups, channels);
  const int second = signature.add_factor(weight[1], channels);
  dims.weight[0] = dims.output[1] = {group, first};
  dims.weight[1] = {second};
  dims.input[1] = {group, second};
  if (call.flag("transposed")) std::swap(dims.input[1], dims.output[1]);
  signature.local_arguments = {{"groups", {{{group}}}}};
  return dims;
}

Signature convolution(const Call& call) {
  ConvolutionDims dims = convolution_dims(call, call.shape(0), call.shape(1));
  dims.signature.operands = {{dims.input}, {dims.weight}};
  if (call.operand("bias")) dims.signature.operands.push_back({{dims.output[1]}, Linearity::kBias});
  dims.signature.results = {{dims.output}};
  return std::move(dims.signature);
}

Signature convolution_backward(const Call& call) {
  ConvolutionDims dims = convolution_dims(call, call.shape(1), call.shape(2));
  dims.signature.operands = {{dims.output, Linearity::kScaled}, {dims.input}, {dims.weight}};
  dims.signature.results = {{dims.input}, {dims.weight}, {{dims.output[1]}}};
  dims.signature.results[2].unaffected_by = {dims.input[1].back()};
  return std::move(dims.signature);
}

// The gradient of a resampling, which is told the input's size.
Signature resampling_backward(const Call& call) {
  const Shape input = required(call.integers("input_size"));
  covered_if(input.size() > 2);
  Shape space;
  for (int dim = 2; dim < std::ssize(input); ++dim) space.push_back(dim);
  Signature signature = alike_except(call, space, {input});
  signature.forbid_empty_shards();
  signature.pass_local_shape("input_size", signature.results[0].dims);
  return signature;
}

// With '#' for the dimension count, and '@' for that many whole dimensions.
void add_for_each_dim_count(RuleTable& rules, int fewest, const std::vector<std::string>& patterns,
                            const std::string& notation, bool may_refuse_values = false) {
  for (int count = fewest; count <= 3; ++count) {
    std::vector<std::string> names(patterns.begin(), patterns.end());
    for (std::string& name : names) name.replace(name.find('#'), 1, std::to_string(count)) += '.';
    std::string spelled;
    for (const char symbol : notation)
      spelled.append(symbol == '@' ? count : 1, symbol == '@' ? '?' : symbol);
    const Rule rule = RuleTable::confirmed(spelled);
    rules.add(std::move(names), may_refuse_values ? rule.may_refuse_values() : rule);
  }
}

}  // namespace

void add_spatial_rules(RuleTable& rules) {
  rules.begin_family("Convolution, pooling and resampling");
  const char* const channels = "the batch, and the groups or else the channels";
  rules.add({"convolution."}, {convolution, channels});
  rules.add({"convolution_backward."}, {convolution_backward, channels});
  add_for_each_dim_count(rules, 2, {"avg_pool#d", "_adaptive_avg_pool#d"}, "...@->...@");
  add_for_each_dim_count(rules, 2, {"avg_pool#d_backward", "_adaptive_avg_pool#d_backward"},
                         "...@,...@->...@");
  add_for_each_dim_count(rules, 2, {"max_pool#d_with_indices", "adaptive_max_pool#d"},
                         "...@->...@,...@");
  add_for_each_dim_count(rules, 2,
                         {"max_pool#d_with_indices_backward", "adaptive_max_pool#d_backward",
                          "fractional_max_pool#d_backward"},
                         "...@,...@,...@->...@");
  add_for_each_dim_count(rules, 2, {"fractional_max_pool#d"}, "nc@,nc?->nc@,nc@");
  add_for_each_dim_count(rules, 2, {"max_unpool#d"}, "...@,...@->...@", true);
  add_for_each_dim_count(rules, 1, {"reflection_pad#d", "replication_pad#d"}, "...@->...@");
  add_for_each_dim_count(rules, 1, {"reflection_pad#d_backward", "replication_pad#d_backward"},
                         "...@,...@->...@");
  std::vector<std::string> forward;
  std::vector<std::string> backward;
  for (const char* name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
        "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
        "upsample_linear1d", "upsample_bilinear2d", "_upsample_bilinear2d_aa", "upsample_bicubic2d",
        "_upsample_bicubic2d_aa", "upsample_trilinear3d"}) {
    forward.push_back(concatenate(name, "."));
    backward.push_back(concatenate(name, "_backward."));
  }
  rules.add(forward, "nc*->nc*");
  rules.add(backward, {resampling_backward, "`nc*->nc*`"});
  rules.add({"grid_sampler_2d.", "grid_sampler_3d."}, "nc*,n*->nc*");
  rules.add({"grid_sampler_2d_backward.", "grid_sampler_3d_backward."}, "nc*,nc*,n*->nc*,n*");
  rules.add({"im2col."}, "...???->...??");
  rules.add({"col2im."}, "...??->...???");
  rules.add({"pixel_shuffle.", "pixel_unshuffle."}, "...???->...???");
  rules.add({"channel_shuffle."}, "nC...->nC...");
}

}  // namespace shardwright
