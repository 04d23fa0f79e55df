#include "shardwright/runtime/experts/layer.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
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
  kFirstBiases
};

size_t first_adapter_of(const ExpertLayer& layer, const std::vector<at::Tensor>& operands) {
  return operands.size() - 2 * layer.adapters.size();
}

// One of the two products of some experts. All matrices are (experts, inputs, outputs).
struct ExpertProduct {
  struct LowRank {
    at::Tensor down;
    at::Tensor up;
    double scale = 1;
  };

  at::Tensor operator()(const at::Tensor& rows, const Shape& counts) const {
    at::Tensor result = grouped_product(rows, matrices, biases, counts);
    // Folded into the matrices, an adapter would cost a copy of them and their whole gradient.
    for (const auto& [down, up, scale] : adapters)
      result =
          result + grouped_product(grouped_product(rows, down, {}, counts) * scale, up, {}, counts);
    return result;
  }

  at::Tensor matrices;
  at::Tensor biases;
  std::vector<LowRank> adapters;
};

// Returns the first or the second product for each round.
std::vector<ExpertProduct> products_by_round(const ExpertLayer& layer,
                                             const std::vector<at::Tensor>& shards, int product,
                                             const Routing& routing, at::ScalarType type) {
  std::vector<ExpertProduct> products;
  for (const at::Tensor& own : routing.by_round(shards[kFirstMatrices + product].to(type)))
    products.push_back({layer.is_transposed ? own : own.mT()});
  size_t next = first_adapter_of(layer, shards);
  if (next > kFirstBiases) {
    const std::vector<at::Tensor> biases = routing.by_round(shards[kFirstBiases + product]);
    for (size_t round = 0; round < products.size(); ++round) products[round].biases = biases[round];
  }
  // Every rank has all experts' adapters. Its gradient for the others' is zero, and joins a sum.
  const ExpertOwners& owners = routing.owners();
  const auto own_by_round = [&](const at::Tensor& all) {
    return routing.by_round(all.slice(0, owners.bounds[owners.own], owners.bounds[owners.own + 1])
                                .to(type)
                                .contiguous());
  };
  const int64_t count = owners.bounds.back();
  for (const ExpertAdapter& adapter : layer.adapters) {
    const at::Tensor& first = shards[next++];
    const at::Tensor& second = shards[next++];
    if (adapter.product != product) continue;
    const int64_t rank = first.size(0) / count;
    const auto down = own_by_round(first.unflatten(0, {count, rank}));
    const auto up = own_by_round(second.unflatten(1, {rank, count}).permute({2, 1, 0}));
    for (size_t round = 0; round < products.size(); ++round)
      products[round].adapters.push_back({down[round].mT(), up[round], adapter.scale});
  }
  return products;
}

at::Tensor loads_of(const Routing& routing, const at::Tensor& choices, const at::Tensor& is_real) {
  const at::Tensor& all = routing.sent_counts();
  if (!is_real.defined()) return all.expand({2, -1});
  const at::Tensor ones = is_real.to(all.options()).unsqueeze(1).expand_as(choices).flatten();
  return at::stack({all, at::zeros_like(all).index_add_(0, choices.flatten().to(at::kLong), ones)});
}

ExpertsResult run_on_shards(const ExpertLayer& layer, const std::vector<at::Tensor>& shards,
                            const ExpertOwners& owners, const at::Tensor& is_real) {
  const at::Tensor& tokens = shards[kTokens];
  const c10::DeviceType device = tokens.device().type();
  const bool is_cast = at::autocast::is_autocast_enabled(device) && tokens.element_size() <= 4;
  const at::ScalarType type =
      is_cast ? at::autocast::get_autocast_dtype(device) : shards[kFirstMatrices].scalar_type();
  const Routing routing(shards[kChoices], owners, layer.name,
                        tokens.size(1) * static_cast<int64_t>(at::elementSize(type)));
  const std::vector<ExpertProduct> first = products_by_round(layer, shards, 0, routing, type);
  const std::vector<ExpertProduct> second = products_by_round(layer, shards, 1, routing, type);
  const at::Tensor result =
      routing.run(tokens.to(type), shards[kShares],
                  [&](size_t round, const at::Tensor& rows, const Shape& counts) {
                    return second[round](layer.gate(first[round](rows, counts)), counts);
                  });
  return {result.to(tokens.scalar_type()), loads_of(routing, shards[kChoices], is_real)};
}

Shape adapted_products(const ExpertLayer& layer) {
  Shape products;
  for (const ExpertAdapter& adapter : layer.adapters) products.push_back(adapter.product);
  return products;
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
               {"run", layer.run},
               {"adapted", adapted_products(layer)}}} {
    for (const at::Tensor& operand : operands) call_.operands.push_back(type_of(operand));
    const std::optional<Signature> signature = signature_of(experts_rule(), call_);
    TORCH_CHECK(signature, layer.name, " cannot route tokens of shape ", operands[kTokens].sizes(),
                " by choices of shape ", operands[kChoices].sizes(), " and weights of shape ",
                operands[kShares].sizes());
    signature_ = *signature;
    if (experts_.size() > 1) experts_ = {whole_factor(extent_of(experts_))};
  }

  ExpertsResult run(const at::Tensor& is_real) {
    const bool is_shape_only = std::ranges::any_of(operands_, [](const at::Tensor& operand) {
      return distributed_impl(operand) != nullptr && distributed_impl(operand)->is_shape_only();
    });
    const ExpertsResult result = is_shape_only ? shapes_alone() : compute(is_real);
    if (Capture* capture = Capture::current())
      capture->add({"shardwright::experts", call_, signature_}, operands_, result.tokens);
    return result;
  }

 private:
  ExpertsResult shapes_alone() const {
    const at::Tensor& tokens = operands_[kTokens];
    return {wrap_replicated(at::empty(tokens.sizes(), tokens.options().device(at::kMeta)), mesh_,
                            tokens.device())};
  }

  // Whether an operand is one of those that ep deals out.
  bool is_dealt_out(size_t index) const {
    return index >= kFirstMatrices && index < first_adapter_of(layer_, operands_);
  }

  Strategy strategy() const {
    std::vector<LayoutRef> layouts;
    for (size_t index = 0; index < operands_.size(); ++index) {
      const LayoutRef own = layout_of(operands_[index]);
      layouts.push_back(is_dealt_out(index) ? with_first_dim(own, {whole_factor(own->shape()[0])})
                                            : own);
    }
    return choose_strategy(
        {call_, signature_, layouts, mesh_.grid(), false, mesh_.communicator()->network()});
  }

  ExpertOwners owners() const {
    if (!is_split(experts_)) return all_here(operands_);
    const Factor& own = experts_[0];
    for (size_t index = kFirstMatrices; is_dealt_out(index); ++index) {
      TORCH_CHECK(!operands_[index].grad_fn() || !overlap(own.parts, mesh_.independent_parts()),
                  layer_.name,
                  " is given weights that were computed from others. Under ep "
                  "that needs the replicas to run as one program: pass mixes_samples=True.");
    }
    return {&mesh_.group_along(own.parts), mesh_.grid().ranks_along(own.parts, mesh_.coordinate()),
            own.bounds, position_in(own.parts, mesh_.coordinate())};
  }

  ExpertsResult compute(const at::Tensor& is_real) const {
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
      LayoutRef layout = chosen.operands[index];
      if (index < kFirstMatrices) layout = with_first_dim(layout, tokens);
      if (is_dealt_out(index)) layout = with_first_dim(layout, experts_);
      const Parts sharing = required(without(working, layout->used_parts()));
      shards.push_back(to_local(operands_[index], mesh_, layout,
                                layout->with_pending({{ReduceOp::kSum, sharing}})));
    }
    const ExpertsResult own = run_on_shards(
        layer_, shards, owners(),
        is_real.defined() ? to_local(is_real, mesh_, Layout::make({tokens})) : is_real);
    const LayoutRef layout = with_first_dim(wanted, tokens);
    const at::Tensor result = from_local(own.tokens, mesh_, layout);
    const bool is_first =
        position_in(required(without(lockstep, parts_of(tokens))), mesh_.coordinate()) == 0;
    return {layout == wanted ? result : redistribute(result, mesh_, wanted),
            is_first ? own.load : at::Tensor()};
  }

  const ExpertLayer& layer_;
  const std::vector<at::Tensor>& operands_;
  const DeviceMesh& mesh_;
  DimLayout experts_;
  Call call_;
  Signature signature_;
};

}  // namespace

ExpertsResult run_experts(const ExpertLayer& layer, const std::vector<at::Tensor>& operands,
                          const at::Tensor& is_real) {
  const PurposeScope purpose({layer.name});
  for (auto operand = operands.rbegin(); operand != operands.rend(); ++operand) {
    if (const DistributedImpl* impl = distributed_impl(*operand))
      return SplitExperts(layer, operands, impl->mesh()).run(is_real);
  }
  return run_on_shards(layer, operands, all_here(operands), is_real);
}

}  // namespace shardwright
