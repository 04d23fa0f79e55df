// Normalisation and losses.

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

using NormalizedDims = Normalized (*)(Signature&, const Call&);

template <NormalizedDims kDimsOf>
Signature norm(const Call& call) {
  Signature signature;
  const Normalized dims = kDimsOf(signature, call);
  signature.operands.assign(call.operands.size(), {dims.weight});
  signature.operands[0] = {dims.input};
  signature.results = {{dims.input}, {dims.statistics}, {dims.statistics}};
  return signature;
}

template <NormalizedDims kDimsOf>
Signature norm_backward(const Call& call) {
  Signature signature;
  const Normalized dims = kDimsOf(signature, call);
  signature.operands = {
      {dims.input, Linearity::kScaled}, {dims.input}, {dims.statistics}, {dims.statistics}};
  signature.operands.resize(call.operands.size(), {dims.weight});
  signature.results = {{dims.input}, {dims.weight}, {dims.weight}};
  return signature;
}

// Channels are (group, channel within it), and each sample's group has its own statistics.
Normalized grouped(Signature& signature, const Call& call) {
  const Shape& shape = call.shape(0);
  const int64_t groups = required(call.integer("group"));
  covered_if(shape.size() >= 2 && groups > 0 && shape[1] % groups == 0 &&
             call.integer("N") == shape[0] && call.integer("C") == shape[1]);
  Normalized dims{signature.add_dims(shape, Splitting::kNever), {}, {}};
  const int batch = signature.add_factor(shape[0], Splitting::kNonEmpty);
  const int group = signature.add_factor(groups, Splitting::kNonEmpty);
  dims.input[0] = {batch};
  dims.input[1] = {group, signature.add_factor(shape[1] / groups, Splitting::kNever)};
  dims.weight = {dims.input[1]};
  dims.statistics = {{batch}, {group}};
  signature.local_arguments = {
      {"N", {{{batch}}}}, {"C", {{dims.input[1]}}}, {"group", {{{group}}}}};
  return dims;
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

}  // namespace

void add_layer_rules(RuleTable& rules) {
  rules.begin_family("Norms and losses");
  rules.add({"native_layer_norm."}, {norm<normalized>, "all that is not normalised"});
  rules.add({"native_layer_norm_backward."},
            {norm_backward<normalized>, "all that is not normalised"});
  rules.add({"native_group_norm."}, {norm<grouped>, "the batch and the groups"});
  rules.add({"native_group_norm_backward."}, {norm_backward<grouped>, "the batch and the groups"});
  rules.add({"cross_entropy_loss.", "nll_loss_nd."}, {class_loss, "any, the classes included"});
  rules.add({"log_softmax.int"}, {log_softmax, "any, the classes included"});
  const Rule loss{elementwise_loss, "any"};
  rules.add({"mse_loss.", "smooth_l1_loss.", "huber_loss.", "soft_margin_loss.",
             "binary_cross_entropy_with_logits."},
            loss);
  rules.add({"binary_cross_entropy."}, loss.may_refuse_values());
  rules.add({"mse_loss_backward.", "smooth_l1_loss_backward.", "huber_loss_backward.",
             "soft_margin_loss_backward.", "binary_cross_entropy_backward."},
            pointwise_rule());
}

}  // namespace shardwright
