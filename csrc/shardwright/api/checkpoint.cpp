// A State as the tensors of a checkpoint, under the names that Python gives them.

#include <torch/optim/adamw.h>

#include "shardwright/api/stored_tensors.h"
#include "shardwright/core/error.h"

namespace shardwright::api {
namespace {

using torch::optim::AdamWParamState;

Tensors given_tensors(const State& state) {
  Tensors tensors = state.others;
  for (const auto& [name, tensor] : state.model) tensors["model/" + name] = tensor;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined() || name.empty()) fail("the state's tensor '", name, "' is not defined");
  }
  return tensors;
}

struct Optimized {
  at::Tensor parameter;
  // One for each name of the parameter. Python uses the first in the model's order.
  std::vector<std::string> prefixes;
  bool has_maximum = false;
};

std::vector<Optimized> optimized_in(const State& state) {
  std::vector<Optimized> all;
  if (state.optimizer == nullptr) return all;
  std::map<const c10::TensorImpl*, std::vector<std::string>> prefixes;
  for (const auto& [name, tensor] : state.model)
    prefixes[tensor.unsafeGetTensorImpl()].push_back("optimizer/state/" + name + "/");
  for (const auto& group : state.optimizer->param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!prefixes.contains(parameter.unsafeGetTensorImpl()))
        fail("the optimizer has a parameter of shape ", parameter.sizes(), " that the model lacks");
      all.push_back({parameter, prefixes[parameter.unsafeGetTensorImpl()],
                     static_cast<const torch::optim::AdamWOptions&>(group.options()).amsgrad()});
    }
  }
  return all;
}

void add_moments(Tensors& tensors, const std::string& prefix, const AdamWParamState& moments,
                 const at::Tensor& step) {
  tensors[prefix + "step"] = step;
  tensors[prefix + "exp_avg"] = moments.exp_avg();
  tensors[prefix + "exp_avg_sq"] = moments.exp_avg_sq();
  if (moments.max_exp_avg_sq().defined())
    tensors[prefix + "max_exp_avg_sq"] = moments.max_exp_avg_sq();
}

}  // namespace

void save(const Job& job, const State& state, const std::filesystem::path& folder) {
  Tensors tensors = given_tensors(state);
  for (const Optimized& one : optimized_in(state)) {
    const auto found = state.optimizer->state().find(one.parameter.unsafeGetTensorImpl());
    if (found == state.optimizer->state().end()) continue;
    const auto& moments = static_cast<const AdamWParamState&>(*found->second);
    add_moments(tensors, one.prefixes[0], moments, at::scalar_tensor(moments.step(), at::kFloat));
  }
  save_tensors(job, tensors, folder);
}

void load(const Job& job, const State& state, const std::filesystem::path& folder) {
  const at::NoGradGuard no_grad;
  const std::vector<Optimized> optimized = optimized_in(state);
  std::map<void*, std::pair<std::unique_ptr<AdamWParamState>, at::Tensor>> loaded;
  load_tensors(job, folder, [&](const auto& has) {
    Tensors tensors = given_tensors(state);
    for (const auto& [parameter, prefixes, has_maximum] : optimized) {
      const auto prefix = std::ranges::find_if(
          prefixes, [&](const std::string& candidate) { return has(candidate + "step"); });
      if (prefix == prefixes.end()) continue;
      auto& [moments, step] = loaded[parameter.unsafeGetTensorImpl()];
      moments = std::make_unique<AdamWParamState>();
      moments->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
      if (has_maximum) moments->max_exp_avg_sq(at::zeros_like(parameter));
      add_moments(tensors, *prefix, *moments, step = at::scalar_tensor(0, at::kFloat));
    }
    if (loaded.empty() && !optimized.empty()) fail("it has no state of an AdamW for this model");
    return tensors;
  });
  if (state.optimizer != nullptr) state.optimizer->state().clear();
  for (auto& [parameter, own] : loaded) {
    own.first->step(own.second.item<int64_t>());
    state.optimizer->state()[parameter] = std::move(own.first);
  }
}

}  // namespace shardwright::api
