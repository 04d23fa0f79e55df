// Saves and loads a State, under the names that Python gives them.

#include <torch/optim/adamw.h>

#include "shardwright/api/internals.h"
#include "shardwright/core/checkpoint/values.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/files.h"
#include "shardwright/runtime/checkpoint/save.h"
#include "shardwright/runtime/checkpoint/shard_reader.h"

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

Tensors tensors_with_moments(const State& state) {
  Tensors tensors = given_tensors(state);
  for (const Optimized& optimized : optimized_in(state)) {
    const auto found = state.optimizer->state().find(optimized.parameter.unsafeGetTensorImpl());
    if (found == state.optimizer->state().end()) continue;
    const auto& moments = static_cast<const AdamWParamState&>(*found->second);
    add_moments(tensors, optimized.prefixes[0], moments,
                at::scalar_tensor(moments.step(), at::kFloat));
  }
  return tensors;
}

// Makes nested dicts of the paths in `names`, each of which gives a tensor's name.
Json nested_value(const std::map<std::string, std::string>& names) {
  std::map<std::string, std::map<std::string, std::string>> below;
  Json::Members members;
  for (const auto& [path, name] : names) {
    const size_t slash = path.find('/');
    const std::string key = path.substr(0, slash);
    if (slash == std::string::npos) {
      members.emplace_back(key, Json::object({{"tensor", name}}));
      continue;
    }
    if (names.contains(key)) fail("'", path, "' lies within another tensor's name");
    below[key][path.substr(slash + 1)] = name;
  }
  for (const auto& [key, inner] : below) members.emplace_back(key, nested_value(inner));
  return dict_value(std::move(members));
}

// Pairs a State with a checkpoint, and changes nothing until it is applied.
class StateLoad {
 public:
  StateLoad(const State& state, const std::filesystem::path& folder, const std::string& text,
            const CheckpointRanks& ranks)
      : state_(state), checkpoint_(folder, text, ranks.rank, ranks.count), reader_(checkpoint_) {
    for_each_tensor_in(checkpoint_.manifest().state, "",
                       [&](const auto& path, const auto& name) { names_[path] = name; });
    Tensors tensors = given_tensors(state);
    add_new_moments(tensors);
    for (const auto& [path, target] : tensors) want(path, target);
    reader_.verify();
  }

  // The stored weights that this rank's model has no place for.
  std::vector<std::string> unused_weights() const {
    std::set<std::string> used;
    for (const auto& [target, name] : sources_) used.insert(name);
    std::vector<std::string> unused;
    for (const auto& [path, name] : names_) {
      if (!state_.model.empty() && path.starts_with("model/") && !used.contains(name) &&
          !state_.model.contains(path.substr(path.find('/') + 1)))
        unused.push_back(path);
    }
    return unused;
  }

  void apply() {
    reader_.read();
    if (state_.optimizer != nullptr) state_.optimizer->state().clear();
    for (auto& [parameter, loaded] : moments_) {
      loaded.first->step(loaded.second.item<int64_t>());
      state_.optimizer->state()[parameter] = std::move(loaded.first);
    }
  }

 private:
  void add_new_moments(Tensors& tensors) {
    const std::vector<Optimized> optimized = optimized_in(state_);
    for (const auto& [parameter, prefixes, has_maximum] : optimized) {
      const auto prefix = std::ranges::find_if(
          prefixes, [&](const std::string& start) { return names_.contains(start + "step"); });
      if (prefix == prefixes.end()) continue;
      auto& [moments, step] = moments_[parameter.unsafeGetTensorImpl()];
      moments = std::make_unique<AdamWParamState>();
      moments->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
      if (has_maximum) moments->max_exp_avg_sq(at::zeros_like(parameter));
      add_moments(tensors, *prefix, *moments, step = at::scalar_tensor(0, at::kFloat));
    }
    const Json* kind = &checkpoint_.manifest().about;
    for (const char* key : {"dict", "optimizer", "dict", "class"})
      kind = kind != nullptr ? kind->find(key) : nullptr;
    if (!optimized.empty() && (moments_.empty() || (kind != nullptr && kind->string() != "AdamW")))
      fail("it has no state of an AdamW for this model");
  }

  at::Tensor read_whole(const StoredTensor& stored) {
    at::Tensor whole = at::empty(stored.shape, dtype_named(stored.dtype));
    ShardReader reader(checkpoint_);
    reader.want(stored.name, whole);
    reader.verify();
    reader.read();
    return whole;
  }

  void want(const std::string& path, const at::Tensor& target) {
    const Manifest& manifest = checkpoint_.manifest();
    if (!names_.contains(path)) fail("it has no tensor ", path);
    const StoredTensor& stored = manifest.tensor(names_[path]);
    expect_fillable(target, path, dtype_named(stored.dtype), stored.shape,
                    checkpoint_.manifest_path());
    const auto [first, is_new] = sources_.emplace(target.unsafeGetTensorImpl(), stored.name);
    if (is_new) {
      reader_.want(stored.name, target);
    } else if (first->second != stored.name &&
               !at::equal(read_whole(stored), read_whole(manifest.tensor(first->second)))) {
      fail(path, " is tied to ", first->second, " here, but has values of its own in ",
           checkpoint_.manifest_path());
    }
  }

  const State& state_;
  OpenCheckpoint checkpoint_;
  ShardReader reader_;
  // The stored tensors' names, by their paths in the state and by the tensors that they fill.
  std::map<std::string, std::string> names_;
  std::map<const c10::TensorImpl*, std::string> sources_;
  // By parameter, its new state and the tensor that takes its step.
  std::map<void*, std::pair<std::unique_ptr<AdamWParamState>, at::Tensor>> moments_;
};

}  // namespace

void save(const Job& job, const State& state, const std::filesystem::path& folder) {
  const CheckpointRanks ranks = checkpoint_ranks(Internals::of(job), "save " + folder.string());
  SavedState saved;
  run_torch_work(ranks, "the state to save", [&] {
    std::map<std::string, std::string> names;
    for (const auto& [path, tensor] : tensors_with_moments(state))
      names[path] = saved.add_tensor(path, tensor, false);
    saved.state = nested_value(names);
    saved.about = dict_value({{"model", dict_value({{"kind", std::string("model")}})}});
  });
  CheckpointSave(ranks, saved, folder, {}).finish();
}

void load(const Job& job, const State& state, const std::filesystem::path& folder) {
  const at::NoGradGuard no_grad;
  const CheckpointRanks ranks = checkpoint_ranks(Internals::of(job), "load " + folder.string());
  // One rank reads it, so that all see the same one.
  const std::string text = ranks.from_first("a checkpoint's manifest", [&] {
    expect_local_path(folder);
    return read_manifest_text(folder);
  });
  std::unique_ptr<StateLoad> loading;
  run_torch_work(ranks, "whether a checkpoint fits",
                 [&] { loading = std::make_unique<StateLoad>(state, folder, text, ranks); });
  ranks.expect_weights_used(loading->unused_weights(), folder / kManifestName);
  run_torch_work(ranks, "the loading of a checkpoint", [&] { loading->apply(); });
}

}  // namespace shardwright::api
