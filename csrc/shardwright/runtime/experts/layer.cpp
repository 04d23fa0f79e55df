#include "shardwright/runtime/experts/layer.h"

#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>

#include "shardwright/core/rules/strategy.h"
#include "shardwright/core/rules/table.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/experts/grouped_product.h"
#include "shardwright/runtime/experts/routing.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

enum ExpertOperand : uint8_t {
  kTokens,
  kChoices,
  kShares,
  kFirstMatrices,
  kSecondMatrices,
  kFirstBiases,
  kSecondBiases
};

ExpertsResult run_on_shards(const ExpertLayer& layer, std::vector<at::Tensor> shards,
                            const ExpertOwners& owners) {
  shards.resize(kSecondBiases + 1);
  const at::Tensor& tokens = shards[kTokens];
  const c10::DeviceType device = tokens.device().type();
  const bool is_cast = at::autocast::is_autocast_enabled(device) && tokens.element_size() <= 4;
  const at::ScalarType type =
      is_cast ? at::autocast::get_autocast_dtype(device) : shards[kFirstMatrices].scalar_type();
  const Routing routing(shards[kChoices], owners, layer.name);
  const auto product = [&](const at::Tensor& rows, int matrices, int biases) {
    const at::Tensor own = shards[matrices].to(type);
    return grouped_product(rows, layer.is_transposed ? own : own.mT(), shards[biases],
                           routing.own_counts());
  };
  const at::Tensor gated =
      layer.gate(product(routing.dispatch(tokens.to(type)), kFirstMatrices, kFirstBiases));
  const at::Tensor results = product(gated, kSecondMatrices, kSecondBiases);
  return {routing.combine(results, shards[kShares]).to(tokens.scalar_type()),
          routing.sent_counts()};
}

ExpertOwners all_here(const std::vector<at::Tensor>& operands) {
  return {nullptr, {0}, {0, operands[kSecondMatrices].size(0)}};
}

LayoutRef with_first_dim(const LayoutRef& layout, DimLayout dim) {
  std::vector<DimLayout> dims = layout->dims();
  dims[0] = std::move(dim);
  return Layout::make(std::move(dims), layout->pending());
}

// One call on distributed tensors.
class SplitExperts {
 public:
  SplitExperts(const ExpertLayer& layer, const std::vector<at::Tensor>& operands,
               const DeviceMesh& mesh)
      : layer_(layer),
        operands_(operands),
        mesh_(mesh),
        experts_(layout_of(operands[kSecondMatrices])->dims()[0]),
        call_{{{"is_transposed", int64_t{layer.is_transposed ? 1 : 0}},
               {"blocks", layer.blocks},
               {"run", layer.run}}} {
    for (const at::Tensor& operand : operands) call_.operands.push_back(type_of(operand));
    const std::optional<Signature> signature = signature_of(experts_rule(), call_);
    TORCH_CHECK(signature, layer.name, " cannot route tokens of shape ", operands[kTokens].sizes(),
                " by choices of shape ", operands[kChoices].sizes(), " and weights of shape ",
                operands[kShares].sizes());
    signature_ = *signature;
    if (experts_.size() > 1) experts_ = {whole_factor(extent_of(experts_))};
  }

  ExpertsResult run() {
    const bool is_shape_only = std::ranges::any_of(operands_, [](const at::Tensor& operand) {
      return distributed_impl(operand) != nullptr && distributed_impl(operand)->is_shape_only();
    });
    const ExpertsResult result = is_shape_only ? shapes_alone() : compute();
    if (Capture* capture = Capture::current())
      capture->add({"shardwright::experts", call_, signature_}, operands_, result.tokens);
    return result;
  }

 private:
  ExpertsResult shapes_alone() const {
    const at::Tensor& tokens = operands_[kTokens];
    return {wrap_replicated(at::empty(tokens.sizes(), tokens.options().device(at::kMeta)), mesh_,
                            tokens.device()),
            at::zeros({extent_of(experts_)}, at::kLong)};
  }

  Strategy strategy() const {
    std::vector<LayoutRef> layouts;
    for (size_t index = 0; index < operands_.size(); ++index) {
      const LayoutRef own = layout_of(operands_[index]);
      layouts.push_back(
          index < kFirstMatrices ? own : with_first_dim(own, {whole_factor(own->shape()[0])}));
    }
    return choose_strategy(
        {call_, signature_, layouts, mesh_.grid(), false, mesh_.communicator()->network()});
  }

  ExpertOwners owners() const {
    if (!is_split(experts_)) return all_here(operands_);
    const Factor& own = experts_[0];
    for (const at::Tensor& weight : std::span(operands_).subspan(kFirstMatrices)) {
      TORCH_CHECK(!weight.grad_fn() || !overlap(own.parts, mesh_.independent_parts()), layer_.name,
                  " is given weights that were computed from others. Under ep "
                  "that needs the replicas to run as one program: pass mixes_samples=True.");
    }
    return {&mesh_.group_along(own.parts), mesh_.grid().ranks_along(own.parts, mesh_.coordinate()),
            own.bounds, position_in(own.parts, mesh_.coordinate())};
  }

  ExpertsResult compute() const {
    const Strategy chosen = strategy();
    const LayoutRef& wanted = chosen.results[0];
    // An expert's gradient adds up the tokens of other replicas, which may have split theirs
    // differently. So no two ranks may have the same work.
    const Parts lockstep = mesh_.grid().parts_besides(mesh_.independent_parts());
    const Parts idle = required(without(lockstep, wanted->used_parts()));
    const DimLayout tokens =
        is_split(experts_) ? split_further(wanted->dims()[0], idle) : wanted->dims()[0];
    const Parts working = is_split(experts_) ? lockstep : wanted->used_parts();

    std::vector<at::Tensor> shards;
    for (size_t index = 0; index < operands_.size(); ++index) {
      const LayoutRef layout =
          with_first_dim(chosen.operands[index], index < kFirstMatrices ? tokens : experts_);
      const Parts sharing = required(without(working, layout->used_parts()));
      shards.push_back(to_local(operands_[index], mesh_, layout,
                                layout->with_pending({{ReduceOp::kSum, sharing}})));
    }
    const ExpertsResult own = run_on_shards(layer_, std::move(shards), owners());
    const LayoutRef layout = with_first_dim(wanted, tokens);
    const at::Tensor result = from_local(own.tokens, mesh_, layout);
    const bool is_first =
        position_in(required(without(lockstep, parts_of(tokens))), mesh_.coordinate()) == 0;
    return {layout == wanted ? result : redistribute(result, mesh_, wanted),
            is_first ? own.load : at::zeros_like(own.load)};
  }

  const ExpertLayer& layer_;
  const std::vector<at::Tensor>& operands_;
  const DeviceMesh& mesh_;
  DimLayout experts_;
  Call call_;
  Signature signature_;
};

}  // namespace

ExpertsResult run_experts(const ExpertLayer& layer, const std::vector<at::Tensor>& operands) {
  const PurposeScope purpose({layer.name});
  for (auto operand = operands.rbegin(); operand != operands.rend(); ++operand) {
    if (const DistributedImpl* impl = distributed_impl(*operand))
      return SplitExperts(layer, operands, impl->mesh()).run();
  }
  return run_on_shards(layer, operands, all_here(operands));
}

}  // namespace shardwright
