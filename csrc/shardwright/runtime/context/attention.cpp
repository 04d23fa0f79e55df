#include "shardwright/runtime/context/attention.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "shardwright/core/context/exchanges.h"
#include "shardwright/core/rules/call.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/context/ring.h"
#include "shardwright/runtime/kernels/attention_shards.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

using torch::autograd::variable_list;

constexpr size_t kTokenDim = 2;

// From (rows, heads, tokens, features).
at::Tensor tokens_first(const at::Tensor& tensor) { return tensor.movedim(kTokenDim, 0); }

// As (rows, heads, tokens, features), in the memory order that projections read and write.
at::Tensor zeros_outside(const Shape& shape, const at::TensorOptions& options) {
  return at::zeros({shape[0], shape[2], shape[1], shape[3]}, options).transpose(1, 2);
}

// One call on this rank's shards, for both passes. Each round's data travel while the round before
// or after it computes.
class Rounds : public torch::CustomClassHolder {
 public:
  // `heads` are by round, and then by way. This rank takes those of `way`.
  Rounds(const QueryKeyValue& shards, std::vector<std::vector<Heads>> heads, int way,
         Regrouping queries, Regrouping keys, Ring ring)
      : heads_(std::move(heads)),
        way_(way),
        queries_(std::move(queries)),
        keys_(std::move(keys)),
        ring_(std::move(ring)),
        query_shape_(shards.query.sizes().vec()),
        key_shape_(shards.key.sizes().vec()),
        value_width_(shards.value.size(3)) {}

  // `kept` gets what `gradients` needs.
  at::Tensor attend(const QueryKeyValue& shards, const at::Tensor& sinks,
                    variable_list& kept) const {
    const Quiet quiet;
    const at::Tensor keys = tokens_first(at::cat({shards.key, shards.value}, 3));
    Shape shape = query_shape_;
    shape[3] = value_width_;
    const at::Tensor result = zeros_outside(shape, shards.query.options());
    const auto start = [&](size_t round, const Arriving& earlier_keys) {
      const Arriving own = queries_.start_in(tokens_first(shards.query), of(round, &Heads::query));
      return std::pair(
          own, has_new_keys(round) ? keys_.start_in(keys, of(round, &Heads::key)) : earlier_keys);
    };
    std::pair<Arriving, Arriving> next = start(0, {});
    Wait leaving = [] {};
    for (size_t round = 0; round < heads_.size(); ++round) {
      const at::Tensor own_queries = next.first();
      const at::Tensor own_keys = next.second();
      if (round + 1 < heads_.size())
        next = start(round + 1, [own_keys] { return at::Tensor(own_keys); });
      const Attended total =
          ring_.attend(own_queries, own_keys, sinks.defined() ? own_heads(sinks, round) : sinks);
      kept.insert(kept.end(), {own_queries, own_keys, total.result, total.log_sum});
      std::exchange(leaving, queries_.start_out(total.result, of(round, &Heads::query),
                                                tokens_first(result)))();
    }
    leaving();
    kept.push_back(sinks);
    return result;
  }

  variable_list gradients(const at::Tensor& result_gradient, const variable_list& kept) const {
    const Quiet quiet;
    const at::ScalarType type = result_gradient.scalar_type();
    Shape shape = key_shape_;
    shape[3] += value_width_;
    const at::Tensor of_queries = zeros_outside(query_shape_, result_gradient.options());
    const at::Tensor of_keys = zeros_outside(shape, result_gradient.options());
    const at::Tensor& sinks = kept.back();
    const at::Tensor of_sinks = sinks.defined() ? at::zeros_like(sinks) : sinks;
    const auto start = [&](size_t round) {
      return queries_.start_in(tokens_first(result_gradient), of(round, &Heads::query));
    };
    Arriving next = start(0);
    std::vector<Wait> leaving;
    at::Tensor key_sum;
    for (size_t round = 0; round < heads_.size(); ++round) {
      const at::Tensor outer = next();
      if (round + 1 < heads_.size()) next = start(round + 1);
      const auto own = std::span(kept).subspan(kKeptInRound * round);
      const auto [own_queries, own_keys] = ring_.gradients(own[0], own[1], {own[2], own[3]}, outer);
      if (sinks.defined()) {
        const at::Tensor weights = (own_heads(sinks, round) - own[3]).exp_();
        const at::Tensor pulls = (outer.to(weights.scalar_type()) * own[2]).sum(3);
        own_heads(of_sinks, round).sub_((weights * pulls).sum(at::IntArrayRef{0, 1}));
      }
      key_sum = has_new_keys(round) ? own_keys : key_sum.add_(own_keys);
      for (const Wait& wait : std::exchange(leaving, {})) wait();
      leaving.push_back(queries_.start_out(own_queries.to(type), of(round, &Heads::query),
                                           tokens_first(of_queries)));
      if (round + 1 < heads_.size() && !has_new_keys(round + 1)) continue;
      leaving.push_back(
          keys_.start_out(key_sum.to(type), of(round, &Heads::key), tokens_first(of_keys)));
    }
    for (const Wait& wait : leaving) wait();
    return {of_queries, of_keys.slice(3, 0, key_shape_[3]), of_keys.slice(3, key_shape_[3]),
            of_sinks};
  }

 private:
  static constexpr size_t kKeptInRound = 4;

  // Selective recomputation would keep every tile's result, and autocast would round the sums.
  struct Quiet {
    c10::impl::ExcludeDispatchKeyGuard keys{c10::python_ks | c10::autocast_dispatch_keyset};
    PurposeScope purpose{{"attention under cp"}};
  };

  bool has_new_keys(size_t round) const {
    return round == 0 || !share_keys(heads_[round - 1], heads_[round]);
  }

  at::Tensor own_heads(const at::Tensor& by_head, size_t round) const {
    const Range own = heads_[round][way_].query;
    return by_head.slice(0, own.begin, own.end);
  }

  // By way.
  std::vector<Range> of(size_t round, Range Heads::* kind) const {
    std::vector<Range> ranges;
    for (const Heads& heads : heads_[round]) ranges.push_back(heads.*kind);
    return ranges;
  }

  std::vector<std::vector<Heads>> heads_;
  int way_;
  Regrouping queries_;
  Regrouping keys_;
  Ring ring_;
  Shape query_shape_;
  Shape key_shape_;
  int64_t value_width_;
};

struct ContextAttention : torch::autograd::Function<ContextAttention> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& sinks,
                            const c10::intrusive_ptr<Rounds>& rounds) {
    variable_list kept;
    // A view could not be written in place afterwards.
    at::Tensor result =
        rounds->attend({query, key, value}, sinks.value_or(at::Tensor()), kept).variable_data();
    context->saved_data["rounds"] = at::IValue::make_capsule(rounds);
    context->save_for_backward(kept);
    return result;
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& outer) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "attention under cp has no second derivative");
    const auto rounds = context->saved_data["rounds"].toCapsule();
    variable_list gradients =
        static_cast<const Rounds&>(*rounds).gradients(outer[0], context->get_saved_variables());
    gradients.emplace_back();
    return gradients;
  }
};

// Each random number belongs to one score, which the ring's tiles cannot tell their kernels.
at::Tensor attend_with_dropout(const QueryKeyValue& inputs, const AttentionMask& mask,
                               double dropout, std::optional<double> scale) {
  const DistributedImpl& query = expect_distributed(inputs.query);
  const DimLayout tokens = query.distribution()->dims()[kTokenDim];
  const int64_t key_count = inputs.key.size(kTokenDim);
  const at::Tensor own =
      mask.block({0, query.size(0)}, tokens[0].held_at(query.mesh().coordinate()), {0, key_count},
                 query.device());
  const Shape shape{own.size(0), 1, query.size(kTokenDim), key_count};
  return at::scaled_dot_product_attention(
      inputs.query, inputs.key, inputs.value,
      from_local(own, query.mesh(), with_tokens(Layout::replicated(shape), tokens)), dropout, false,
      scale, true);
}

// Ranks keep their queries, and fetch only the keys that the window lets those see.
c10::intrusive_ptr<Rounds> rounds_within_window(const QueryKeyValue& shards, const DeviceMesh& mesh,
                                                const Layout& result, AttentionMask& mask,
                                                const Scoring& scoring) {
  const Factor& tokens = result.dims()[kTokenDim][0];
  const Regrouping queries = Regrouping::with_edges(mesh, tokens, 0);
  const Regrouping keys = Regrouping::with_edges(mesh, tokens, required(mask.reach()));
  const int own = position_in(mesh.context().parts(), mesh.coordinate());
  const Ring alone(mesh, {}, {keys.token_count(own)},
                   mask.tiling(result.dims()[0][0].held_at(mesh.coordinate()), queries.runs()[own],
                               {keys.runs()[own]}, shards.query.device()),
                   scoring);
  const Heads all{{0, shards.query.size(1)}, {0, shards.key.size(1)}};
  return c10::make_intrusive<Rounds>(shards, std::vector(1, std::vector{all}), 0, queries, keys,
                                     alone);
}

c10::intrusive_ptr<Rounds> rounds_over_all_keys(const QueryKeyValue& shards, const DeviceMesh& mesh,
                                                const Layout& result, int64_t key_count,
                                                AttentionMask& mask, const Scoring& scoring) {
  const ContextSplit& split = mesh.context();
  const auto regrouping_of = [&](int64_t length) {
    return Regrouping(mesh, split_further({whole_factor(length)}, split.parts())[0],
                      !mask.hides_nothing());
  };
  const Regrouping queries = regrouping_of(result.shape()[kTokenDim]);
  const Regrouping keys = regrouping_of(key_count);
  Shape key_counts;
  for (int place = 0; place < split.ring_size(); ++place)
    key_counts.push_back(keys.token_count(place));
  const int own = position_in(split.parts(), mesh.coordinate());
  const Ring ring(
      mesh, split.ring_parts(), key_counts,
      mask.tiling(result.dims()[0][0].held_at(mesh.coordinate()),
                  queries.runs()[own / split.head_ways], keys.runs(), shards.query.device()),
      scoring);
  return c10::make_intrusive<Rounds>(
      shards, rounds_of_heads(shards.query.size(1), shards.key.size(1), split),
      own % split.head_ways, queries, keys, ring);
}

// Ranks with the same heads each have a term of the gradient.
at::Tensor local_sinks(const at::Tensor& sinks, const DeviceMesh& mesh, const Layout& result) {
  const LayoutRef layout = Layout::make({result.dims()[1]});
  const Parts sharing = required(without(result.split_parts(), layout->split_parts()));
  return to_local(sinks, mesh, layout, layout->with_pending({{ReduceOp::kSum, sharing}}));
}

}  // namespace

bool is_in_context(const QueryKeyValue& inputs) {
  const DistributedImpl* query = distributed_impl(inputs.query);
  if (query == nullptr || query->mesh().context().size == 1 || query->is_shape_only()) return false;
  const Parts context = query->mesh().context().parts();
  for (const at::Tensor& operand : {inputs.query, inputs.key, inputs.value}) {
    if (operand.dim() != 4 || operand.numel() == 0 ||
        autocast_type_of(operand) != autocast_type_of(inputs.query) ||
        operand.size(0) != query->size(0))
      return false;
    const LayoutRef layout = layout_of(operand);
    const std::vector<DimLayout>& dims = layout->dims();
    if (layout->ragged() || dims[0].size() > 1 || overlap(parts_of(dims[0]), context) ||
        overlap(parts_of(dims[1]), context))
      return false;
  }
  const DimLayout tokens = query->distribution()->dims()[kTokenDim];
  return tokens.size() == 1 && includes(tokens[0].parts, context) &&
         query->size(1) % inputs.key.size(1) == 0 && query->size(3) == inputs.key.size(3) &&
         inputs.key.sizes().slice(0, 3) == inputs.value.sizes().slice(0, 3);
}

at::Tensor attend_in_context(const QueryKeyValue& inputs, AttentionMask& mask, double dropout,
                             std::optional<double> scale, const ScoreExtras& extras) {
  TORCH_CHECK(dropout == 0 || (!extras.cap && !extras.sinks),
              "attention under cp takes no dropout beside sinks or a soft cap");
  if (dropout > 0) return attend_with_dropout(inputs, mask, dropout, scale);
  const DeviceMesh& mesh = expect_distributed(inputs.query).mesh();
  const AttentionShards own(autocast_inputs(inputs), mesh, mesh.context().parts());
  const QueryKeyValue& shards = own.local();
  const Layout& result = *own.result_layout();
  const Scoring scoring{scale.value_or(1 / std::sqrt(static_cast<double>(shards.query.size(3)))),
                        extras.cap};
  const int64_t key_count = inputs.key.size(kTokenDim);
  const c10::intrusive_ptr<Rounds> rounds =
      is_narrow_window(mask.reach().value_or(key_count), key_count)
          ? rounds_within_window(shards, mesh, result, mask, scoring)
          : rounds_over_all_keys(shards, mesh, result, key_count, mask, scoring);
  std::optional<at::Tensor> sinks;
  if (extras.sinks) sinks = local_sinks(*extras.sinks, mesh, result);
  return own.distribute_result(
      ContextAttention::apply(shards.query, shards.key, shards.value, sinks, rounds));
}

}  // namespace shardwright
