#include <algorithm>

#include "shardwright/core/rules/notation.h"
#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

// A product of the last two operands. An operand before them is a bias.
Rule product(const std::string& text, Splitting splitting = Splitting::kAny) {
  const auto describe = [notation = Notation(text), splitting](const Call& call) {
    covered_if(call.operand_count() >= 2);
    Signature signature =
        notation.apply({{}, {call.operands.end() - 2, call.operands.end()}}, splitting);
    for (Signature::Operand& operand : signature.operands) operand.linearity = Linearity::kScaled;
    if (call.operand_count() == 3) {
      signature.operands.insert(
          signature.operands.begin(),
          {signature.broadcast(call.shape(0), signature.results[0].dims), Linearity::kBias});
    }
    return signature;
  };
  return {describe, "`" + text + "`; a pending sum passes"};
}

Signature cross(const Call& call) {
  Signature signature = pointwise(call);
  covered_if(call.dim_count(0) == call.dim_count(1));
  signature.keep_whole(
      signature.results[0].dims[wrap_dim(required(call.integer("dim")), call.dim_count(0))]);
  return signature;
}

// Queries (..., heads, length, width) against keys and values that may have fewer heads.
Signature attention(const Call& call) {
  const Shape& query = call.shape(0);
  const Shape& key = call.shape(1);
  const Shape& value = call.shape(2);
  covered_if(query.size() >= 2 && key.size() == query.size() && value.size() == query.size());
  Signature signature;
  FactorDims query_batch = signature.add_dims(Shape(query.begin(), query.end() - 2));
  FactorDims key_batch = query_batch;
  if (call.flag("enable_gqa") && query.size() >= 3) {
    // Query heads go with their KV head, so they are split as (KV head, head within the group).
    const size_t heads = query.size() - 3;
    covered_if(key[heads] > 0 && query[heads] % key[heads] == 0);
    const int kv_head = signature.add_factor(key[heads]);
    key_batch[heads] = {kv_head};
    query_batch[heads] = {kv_head, signature.add_factor(query[heads] / key[heads])};
  }
  const auto whole = [&](int64_t extent) {
    return FactorList{signature.add_factor(extent, Splitting::kNever)};
  };
  const auto with = [](FactorDims dims, const FactorList& rows, const FactorList& columns) {
    dims.insert(dims.end(), {rows, columns});
    return dims;
  };
  // A causal mask needs each query's position, which the kernels do not take.
  const FactorList queries{signature.add_factor(
      query[query.size() - 2], call.flag("is_causal") ? Splitting::kNever : Splitting::kAny)};
  const FactorList keys = whole(key[key.size() - 2]);
  const FactorList width = whole(query.back());
  const FactorList value_width = whole(value.back());
  signature.operands = {{with(query_batch, queries, width)},
                        {signature.broadcast(key, with(key_batch, keys, width))},
                        {signature.broadcast(value, with(key_batch, keys, value_width))}};
  if (const auto mask = call.operand("attn_mask")) {
    signature.operands.push_back(
        {signature.broadcast(call.shape(*mask), with(query_batch, queries, keys))});
  }
  signature.results = {{with(query_batch, queries, value_width), ReduceOp::kSum, true}};
  return signature;
}

// Tokens, and each one's chosen experts and their weights. Then the experts' first and second
// matrices, and perhaps a bias for each. The first gives `blocks` runs of features, such as a
// gate's and a value's, of which `run` belong together; no `run` means that they must be whole.
// Last come A and B of each low-rank adapter, as peft stores them. `adapted` has its product.
Signature experts(const Call& call) {
  const Shape adapted = required(call.integers("adapted"));
  const int first_adapter = call.operand_count() - 2 * static_cast<int>(adapted.size());
  covered_if((first_adapter == 5 || first_adapter == 7) && call.dim_count(0) == 2 &&
             call.dim_count(1) == 2 && call.dim_count(4) == 3);
  const bool is_transposed = call.flag("is_transposed");
  const int64_t run = required(call.integer("run"));
  Signature signature;
  const auto whole = [&](int64_t extent) {
    return signature.add_factor(extent, Splitting::kNever);
  };
  const int tokens = signature.add_factor(call.shape(0)[0]);
  const int width = whole(call.shape(0)[1]);
  const int choices = whole(call.shape(1)[1]);
  // Dealing out the experts is ep's business, which no strategy sees.
  const int count = whole(call.shape(4)[0]);
  const int inner = signature.add_factor(call.shape(4)[is_transposed ? 1 : 2],
                                         run > 0 ? Splitting::kAny : Splitting::kNever);
  const FactorList gated{whole(required(call.integer("blocks"))), inner,
                         whole(std::max<int64_t>(run, 1))};
  const auto matrix = [&](const FactorList& rows, const FactorList& columns) {
    return is_transposed ? FactorDims{{count}, columns, rows} : FactorDims{{count}, rows, columns};
  };
  signature.operands = {{{{tokens}, {width}}},
                        {{{tokens}, {choices}}},
                        {{{tokens}, {choices}}},
                        {matrix(gated, {width})},
                        {matrix({width}, {inner})}};
  if (first_adapter == 7) {
    signature.operands.push_back({{{count}, gated}});
    signature.operands.push_back({{{count}, {width}}, Linearity::kBias});
  }
  for (const int64_t product : adapted) {
    const int rank =
        whole(call.shape(static_cast<int>(signature.operands.size()))[0] / call.shape(4)[0]);
    signature.operands.push_back({{{count, rank}, {product == 0 ? width : inner}}});
    signature.operands.push_back({{product == 0 ? gated : FactorList{width}, {rank, count}}});
  }
  signature.results = {{{{tokens}, {width}}}};
  // Replicas with different numbers of tokens share their experts, and so must split them alike.
  signature.leader = 4;
  return signature;
}

}  // namespace

const Rule& experts_rule() {
  static const Rule rule{experts, "the tokens, and the features within each expert"};
  return rule;
}

void add_product_rules(RuleTable& rules) {
  rules.begin_family("Products and attention");
  rules.add({"mm.", "addmm."}, product("mk,kn->mn"));
  rules.add({"bmm.", "baddbmm."}, product("bmk,bkn->bmn"));
  rules.add({"dot.", "vdot."}, product("k,k->"));
  // With nothing to multiply, these return their bias without broadcasting it.
  rules.add({"mv.", "addmv."}, product("mk,k->m", Splitting::kNonEmpty));
  rules.add({"addbmm."}, product("bmk,bkn->mn", Splitting::kNonEmpty));
  rules.add({"addr."}, product("m,n->mn", Splitting::kNonEmpty));
  rules.add({"linalg_cross."}, {cross, "all but `dim`"});
  rules.add({"_euclidean_dist.", "_cdist_forward."}, "...pM,...rM->...pr");
  rules.add({"_cdist_backward."}, "...pr,...pM,...rM,...pr->...pM");
  rules.add({"scaled_dot_product_attention."},
            {attention, "the batch and the heads; the queries too, unless it is causal"});
}

}  // namespace shardwright
