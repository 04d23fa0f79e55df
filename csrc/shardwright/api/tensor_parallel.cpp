#include <fnmatch.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <set>

#include "shardwright/api/internals.h"
#include "shardwright/core/error.h"

namespace shardwright::api {
namespace {

using torch::nn::Module;

struct RegisteredParameters : Module {
  static auto& of(Module& module) { return module.*&RegisteredParameters::parameters_; }
};

// A module holds each parameter twice, and only for these two do we know the second place.
std::vector<at::Tensor*> fields_of(Module& module) {
  if (auto* linear = module.as<torch::nn::Linear>()) return {&linear->weight, &linear->bias};
  if (auto* embedding = module.as<torch::nn::Embedding>()) return {&embedding->weight};
  return {};
}

// By parameter. A tied one keeps the layout that it is given first.
using Splits = std::map<const c10::TensorImpl*, Placements>;

void add_splits(Splits& splits, Module& module, Style style, const std::string& pattern) {
  const std::vector<at::Tensor*> fields = fields_of(module);
  if (fields.empty())
    fail("'", pattern, "' names a ", module.name(), "; a style splits a Linear or an Embedding");
  const bool is_linear = fields.size() == 2;
  const bool is_colwise = style == Style::kColwise;
  splits.try_emplace(fields[0]->unsafeGetTensorImpl(),
                     Placements{Shard{is_linear == is_colwise ? 0 : 1}});
  if (is_linear && is_colwise && fields[1]->defined())
    splits.try_emplace(fields[1]->unsafeGetTensorImpl(), Placements{Shard{0}});
}

void expect_replaceable(const std::vector<Module*>& modules, const Splits& splits) {
  // By parameter, one of its handles and how many of them the model holds.
  std::map<const c10::TensorImpl*, std::pair<const at::Tensor*, size_t>> held;
  const auto count = [&](const at::Tensor& handle) {
    auto& [some, number] = held[handle.unsafeGetTensorImpl()];
    some = &handle;
    ++number;
  };
  for (Module* module : std::set(modules.begin(), modules.end())) {
    for (const auto& entry : RegisteredParameters::of(*module)) {
      if (is_dtensor(entry.value())) fail("the model is already distributed");
      if (splits.contains(entry.value().unsafeGetTensorImpl()) && fields_of(*module).empty())
        fail("a split weight is tied to '", entry.key(), "' of a ", module->name());
      count(entry.value());
    }
    for (const at::Tensor* field : fields_of(*module)) count(*field);
  }
  for (const auto& [impl, placements] : splits) {
    if (const auto& [handle, number] = held[impl]; handle->use_count() > number) {
      fail("something else holds a weight of shape ", handle->sizes(),
           " that is to be replaced by "
           "its shards. Make optimizers after parallelize_module.");
    }
  }
}

std::string as_path(std::string name) {
  std::ranges::replace(name, '.', '/');
  return name;
}

}  // namespace

std::vector<std::shared_ptr<Module>> modules_matching(const Module& model,
                                                      const std::string& pattern) {
  std::vector<std::shared_ptr<Module>> found;
  for (const auto& entry : model.named_modules("", false)) {
    if (fnmatch(as_path(pattern).c_str(), as_path(entry.key()).c_str(), FNM_PATHNAME) == 0)
      found.push_back(entry.value());
  }
  if (found.empty()) fail("'", pattern, "' names no module of the model");
  return found;
}

void expect_own_memory(const Module& model) {
  std::map<const void*, std::pair<std::string, const c10::TensorImpl*>> owners;
  for (const auto& entry : model.named_parameters()) {
    const at::Tensor& parameter = entry.value();
    if (is_dtensor(parameter) || parameter.numel() == 0) continue;
    const auto& [name, impl] =
        owners.try_emplace(parameter.const_data_ptr(), entry.key(), parameter.unsafeGetTensorImpl())
            .first->second;
    if (impl != parameter.unsafeGetTensorImpl())
      fail(entry.key(), " shares its memory with ", name,
           "; tie them by using one tensor or module");
  }
}

void parallelize_module(Module& model, const Mesh& mesh, const std::map<std::string, Style>& plan) {
  const DeviceMesh& line = line_of(mesh, "parallelize_module");
  Splits splits;
  for (const auto& [pattern, style] : plan) {
    for (const auto& module : modules_matching(model, pattern))
      add_splits(splits, *module, style, pattern);
  }
  std::vector<Module*> modules{&model};
  for (const auto& module : model.modules(false)) modules.push_back(module.get());
  expect_own_memory(model);
  expect_replaceable(modules, splits);

  // It keeps the old tensors, so that no new one gets the address of one.
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> replaced;
  const auto replace = [&](at::Tensor& parameter) {
    if (!parameter.defined() || is_dtensor(parameter)) return;
    auto& [before, after] = replaced[parameter.unsafeGetTensorImpl()];
    if (!std::exchange(before, parameter).defined()) {
      if (const auto split = splits.find(parameter.unsafeGetTensorImpl()); split != splits.end()) {
        after = distribute_tensor(parameter, mesh, split->second);
      } else {
        const at::Tensor values = parameter.detach().to(line.device()).contiguous();
        line.group_along(line.grid().all_axes()).broadcast(values);
        (after = parameter).set_data(values);
      }
    }
    parameter = after;
  };
  for (Module* module : modules) {
    for (auto& entry : RegisteredParameters::of(*module)) replace(entry.value());
    for (at::Tensor* field : fields_of(*module)) replace(*field);
  }
}

}  // namespace shardwright::api
