// Normalisation, convolution, dropout and losses.

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

struct Normalized {
  FactorDims input;
  FactorDims weight;
  FactorDims statistics;
};

Normalized normalized(Signature& signature, const Call& call) {
  const size_t count = required(call.integers("normalized_shape")).size();
  covered_if(count <= call.shape(0).size());
  Normalized dims;
  dims.statistics = dims.input = signature.add_dims(call.shape(0));
  for (size_t dim = dims.input.size() - count; dim < dims.input.size(); ++dim) {
    signature.keep_whole(dims.input[dim]);
    dims.weight.push_back(dims.input[dim]);
    dims.statistics[dim].clear();
  }
  return dims;
}

Signature layer_norm(const Call& call) {
  Signature signature;
  const Normalized dims = normalized(signature, call);
  signature.operands.assign(call.operands.size(), {dims.weight});
  signature.operands[0] = {dims.input};
  signature.results = {{dims.input}, {dims.statistics}, {dims.statistics}};
  return signature;
}

Signature layer_norm_backward(const Call& call) {
  Signature signature;
  const Normalized dims = normalized(signature, call);
  signature.operands = {
      {dims.input, Linearity::kScaled}, {dims.input}, {dims.statistics}, {dims.statistics}};
  signature.operands.resize(call.operands.size(), {dims.weight});
  signature.results = {{dims.input}, {dims.weight}, {dims.weight}};
  return signature;
}

// Only the batch dimension may be split.
FactorDims batched(Signature& signature, int batch, const Shape& shape) {
  FactorDims dims = signature.add_dims(shape, Splitting::kNever);
  dims[0] = {batch};
  return dims;
}

Signature convolution(const Call& call) {
  const Shape& weight = call.shape(1);
  Shape output = call.shape(0);
  covered_if(!call.flag("transposed") && output.size() == weight.size() && output.size() > 2);
  const auto setting = [&](const char* name, size_t dim) {
    const Shape values = required(call.integers(name));
    covered_if(values.size() == 1 || values.size() == output.size() - 2);
    return values[values.size() == 1 ? 0 : dim - 2];
  };
  output[1] = weight[0];
  for (size_t dim = 2; dim < output.size(); ++dim) {
    const int64_t reach = setting("dilation", dim) * (weight[dim] - 1) + 1;
    const int64_t room = output[dim] + 2 * setting("padding", dim) - reach;
    covered_if(room >= 0 && setting("stride", dim) > 0);
    output[dim] = room / setting("stride", dim) + 1;
  }
  Signature signature;
  const int batch = signature.add_factor(output[0]);
  signature.operands = {{batched(signature, batch, call.shape(0))}};
  for (int operand = 1; operand < call.operand_count(); ++operand) {
    signature.operands.push_back({signature.add_dims(call.shape(operand), Splitting::kNever)});
  }
  signature.results = {{batched(signature, batch, output)}};
  return signature;
}

Signature convolution_backward(const Call& call) {
  covered_if(!call.flag("transposed") && call.dim_count(1) == call.dim_count(2));
  Signature signature;
  const int batch = signature.add_factor(call.shape(0)[0]);
  const FactorDims input = batched(signature, batch, call.shape(1));
  const FactorDims weight = signature.add_dims(call.shape(2), Splitting::kNever);
  signature.operands = {{batched(signature, batch, call.shape(0))}, {input}, {weight}};
  signature.results = {{input}, {weight}, {{weight[0]}}};
  return signature;
}

constexpr int64_t kNoReduction = 0;

// Scores (batch, class, ...) against class indices or probabilities. The kernel finishes the sum
// over classes itself, so only the batch can leave the loss pending.
Signature class_loss(const Call& call) {
  covered_if(call.dim_count(0) >= 1);
  Signature signature;
  const FactorDims scores = signature.add_dims(call.shape(0));
  const int class_dim = call.dim_count(0) == 1 ? 0 : 1;
  signature.factors[class_dim].splitting = Splitting::kContiguous;
  signature.finished_factor = class_dim;
  FactorDims rows = scores;
  rows.erase(rows.begin() + class_dim);
  signature.operands = {{scores}, {call.shape(1) == call.shape(0) ? scores : rows}};
  if (call.operand("weight")) signature.operands.push_back({{scores[class_dim]}});
  signature.results = {{call.integer("reduction") == kNoReduction ? rows : FactorDims{}}};
  return signature;
}

Signature log_softmax(const Call& call) {
  Signature signature = pointwise(call);
  signature.finished_factor = wrap_dim(required(call.integer("dim")), call.dim_count(0));
  return signature;
}

// The kernel of a mean divides by the global count.
Signature elementwise_loss(const Call& call) {
  Signature signature = pointwise(call);
  if (call.integer("reduction") != kNoReduction) signature.results = {{}};
  return signature;
}

Signature dropout(const Call& call) {
  Signature signature = pointwise(call);
  signature.results.push_back(signature.results[0]);
  return signature;
}

}  // namespace

void add_layer_rules(RuleTable& rules) {
  rules.add({"native_layer_norm."}, layer_norm);
  rules.add({"native_layer_norm_backward."}, layer_norm_backward);
  rules.add({"convolution."}, convolution);
  rules.add({"convolution_backward."}, convolution_backward);
  rules.add({"cross_entropy_loss.", "nll_loss_nd."}, class_loss);
  rules.add({"log_softmax.int"}, log_softmax);
  rules.add({"mse_loss.", "smooth_l1_loss.", "huber_loss."}, elementwise_loss);
  rules.add({"mse_loss_backward.", "smooth_l1_loss_backward.", "huber_loss_backward."}, pointwise);
  rules.add({"native_dropout."}, dropout);
}

}  // namespace shardwright
