#include "shardwright/core/graph/derivative.h"

#include <map>

namespace shardwright {

Derivative derivative_of(const Graph::Node& node) {
  using enum Derivative::Family;
  using enum Derivative::Keeps;
  static const auto known = [] {
    std::map<std::string_view, Derivative> table;
    const auto add = [&](Derivative derivative, std::initializer_list<const char*> names) {
      for (const char* name : names) table[name] = derivative;
    };
    add({kView, kSelectors, 0}, {"_unsafe_view"});
    add({kView, kSelectors, 2}, {"slice", "select", "diagonal", "unfold", "as_strided"});
    add({kView, kSelectors, 1}, {"split", "split_with_sizes", "unbind"});
    add({kStream, kSelectors, 0}, {"add", "clone", "cat", "sum", "copy"});
    add({kStream, kSelectors, 1},
        {"sub",   "rsub",         "neg",       "_to_copy",  "mean",
         "stack", "masked_fill",  "where",     "repeat",    "constant_pad_nd",
         "index", "index_select", "index_add", "index_put", "roll",
         "flip",  "tril",         "triu",      "cumsum",    "native_dropout"});
    add({kStream, kFactors, 1}, {"mul", "div"});
    add({kStream, kResult, 1}, {"relu", "tanh", "sigmoid", "exp", "_softmax", "_safe_softmax",
                                "_log_softmax", "log_softmax"});
    add({kStream, kResult, 3}, {"rsqrt", "sqrt", "reciprocal"});
    add({kStream, kOperands, 3}, {"pow", "erf"});
    add({kProduct, kFactors}, {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"});
    add({kConvolution, kOperands}, {"convolution"});
    add({kAttention, kAll}, {"scaled_dot_product_attention", "attention_kernel"});
    add({kExperts, kSelectors}, {"experts"});
    add({kLookup, kSelectors}, {"embedding"});
    // It keeps the log-probabilities.
    add({kLoss, kSelectors, 2}, {"cross_entropy_loss"});
    add({kStream, kSelectors, 0, true}, {"dequantize_nf4"});
    return table;
  }();
  if (node.inner_work) return {kScan, kOperands};
  if (const auto found = known.find(node.operator_name()); found != known.end())
    return found->second;
  return node.is_view ? Derivative{kView, kSelectors, 0} : Derivative{};
}

}  // namespace shardwright
