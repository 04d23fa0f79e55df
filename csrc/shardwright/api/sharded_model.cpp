#include <torch/nn/module.h>

#include <numeric>

#include "shardwright/api/internals.h"
#include "shardwright/core/error.h"
#include "shardwright/core/sharding/flat.h"
#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/sharding/engine.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright::api {

// A module's own parameter. Its gradient is only a mark, which `zero_grad` on the module removes.
struct Leaf {
  at::Tensor parameter;
  at::Tensor mark;
  at::Tensor shard;
};

namespace {

using torch::nn::Module;

void follow_zero_grad(const std::vector<Leaf>& leaves) {
  for (const auto& [parameter, mark, shard] : leaves) {
    if (!std::exchange(parameter.mutable_grad(), mark).defined()) shard.mutable_grad().reset();
  }
}

// The same to autograd, but reading it throws.
at::Tensor without_data(const at::Tensor& tensor) {
  if (const DistributedImpl* impl = distributed_impl(tensor))
    return wrap(without_data(impl->local()), impl->distribution(), impl->mesh(), tensor.device());
  const c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.nbytes(),
                             at::DataPtr(nullptr, tensor.device()));
  at::Tensor absent = at::empty({0}, tensor.options()).set_(storage, 0, tensor.sizes());
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "a sharded module's own parameter has data only while the module is called through "
      "shardwright::api::forward. Give optimizers and checkpoints the ShardedModel's parameters.");
  return absent;
}

struct Gatherer {
  std::shared_ptr<ShardingEngine> engine;
  std::shared_ptr<Site> site;
  // Only for the whole model.
  std::shared_ptr<std::vector<Leaf>> leaves;
};

// libtorch's modules have no hooks, so `forward` looks them up here.
struct Gatherers {
  std::mutex mutex;
  std::map<const Module*, Gatherer> by_module;
};

Gatherers& gatherers() {
  static auto* const all = new Gatherers();
  return *all;
}

Gatherer gatherer_of(const Module& module) {
  const std::scoped_lock lock(gatherers().mutex);
  const auto found = gatherers().by_module.find(&module);
  return found != gatherers().by_module.end() ? found->second : Gatherer{};
}

// All shards lie on it, so that they can be clipped together. Its first axis is the data's.
const DeviceMesh& joint_mesh(const DeviceMesh& data) {
  std::vector<int> axes = data.root_axes();
  for (int axis = 0; axis < data.root().grid().axis_count(); ++axis) {
    if (axis != axes[0]) axes.push_back(axis);
  }
  return data.root().sub_mesh(axes);
}

}  // namespace

struct ShardedModel::Parts {
  void expect_shardable(const Module& model) const {
    if (gatherer_of(model).site) fail("the model is already sharded");
    for (const auto& entry : model.named_parameters()) {
      const DistributedImpl* impl = distributed_impl(entry.value());
      if (impl != nullptr &&
          (&impl->mesh().root() != &data.root() ||
           std::ranges::count(impl->mesh().root_axes(), data.root_axes()[0]) > 0)) {
        fail(entry.key(), " is on the ", to_string(impl->mesh().grid()),
             "; take that and the sharding's mesh from different axes of one mesh");
      }
    }
  }

  LayoutRef layout_on_joint(const at::Tensor& parameter) const {
    const DistributedImpl* impl = distributed_impl(parameter);
    if (impl == nullptr) return layout_of(parameter);
    std::vector<int> axes = impl->mesh().root_axes();
    for (int& axis : axes) axis += axis < data.root_axes()[0] ? 1 : 0;
    return on_axes(*impl->distribution(), axes);
  }

  // The module's own tensors become the gathered leaves, so its code needs no change.
  void add_unit(const std::vector<at::Tensor>& parameters, bool can_be_cut) {
    std::vector<LayoutRef> layouts;
    layouts.reserve(parameters.size());
    for (const at::Tensor& parameter : parameters) layouts.push_back(layout_on_joint(parameter));
    if (can_be_cut)
      layouts = flatten_over(layouts, data.grid().whole_axis(0), flat_alignment_on(data.device()));
    std::vector<Unit::Member> members;
    for (size_t index = 0; index < parameters.size(); ++index) {
      const at::Tensor values = parameters[index].detach();
      const DistributedImpl* impl = distributed_impl(values);
      const at::Tensor shard = impl != nullptr
                                   ? shardwright::redistribute(values, joint, layouts[index])
                                   : distribute(values, joint, layouts[index], 0);
      members.push_back({shard.set_requires_grad(parameters[index].requires_grad()),
                         impl != nullptr ? &impl->mesh() : nullptr,
                         impl != nullptr ? impl->distribution() : nullptr});
    }
    const std::shared_ptr<Unit> unit = engine->add_unit(members, {});
    unit->divisor = data.grid().size();
    const std::vector<at::Tensor> views = unit->gathered_views();
    std::vector<at::Tensor> absent(views.size());
    std::ranges::transform(views, absent.begin(), without_data);
    unit->swap = [parameters, views, absent](bool is_gathered) {
      for (size_t index = 0; index < parameters.size(); ++index)
        parameters[index].set_data(is_gathered ? views[index] : absent[index]);
    };
    unit->swap(false);
    for (size_t index = 0; index < parameters.size(); ++index) {
      parameters[index].mutable_grad() = absent[index];
      leaves->push_back({parameters[index], absent[index], members[index].shard});
      owners[parameters[index].unsafeGetTensorImpl()] = {unit, members[index].shard};
    }
    engine->bind_unit(unit, parameters);
  }

  void add_own_parameters(std::vector<at::Tensor>& found, const Module& module) const {
    for (const at::Tensor& parameter : module.parameters(false)) found.push_back(parameter);
    for (const auto& child : module.children()) {
      if (!sites.contains(child.get())) add_own_parameters(found, *child);
    }
  }

  void add_site(const Module& module) {
    std::vector<at::Tensor> parameters;
    add_own_parameters(parameters, module);
    std::map<std::tuple<at::ScalarType, bool, bool>, std::vector<at::Tensor>> alike;
    for (const at::Tensor& parameter : parameters) {
      if (!owners.try_emplace(parameter.unsafeGetTensorImpl()).second) continue;
      const bool can_be_cut = parameter.dim() > 0 && parameter.numel() > 0;
      alike[{parameter.scalar_type(), parameter.requires_grad(), can_be_cut}].push_back(parameter);
    }
    for (const auto& [kind, same] : alike) add_unit(same, std::get<2>(kind));
    Site& site = *(sites[&module] = std::make_shared<Site>());
    for (const at::Tensor& parameter : parameters) {
      const std::shared_ptr<Unit>& unit = owners[parameter.unsafeGetTensorImpl()].first;
      if (std::ranges::count(site.units, unit) == 0) site.units.push_back(unit);
    }
  }

  const DeviceMesh& data;
  const DeviceMesh& joint;
  std::shared_ptr<ShardingEngine> engine;
  // By a module's parameter, its unit and its shard.
  std::map<const c10::TensorImpl*, std::pair<std::shared_ptr<Unit>, at::Tensor>> owners;
  std::map<const Module*, std::shared_ptr<Site>> sites;
  Tensors shards;
  std::shared_ptr<std::vector<Leaf>> leaves = std::make_shared<std::vector<Leaf>>();
};

ShardedModel::ShardedModel(Module& model, const Mesh& mesh,
                           const std::vector<std::string>& blocks) {
  const DeviceMesh& data = line_of(mesh, "ShardedModel");
  parts_ = std::make_unique<Parts>(data, joint_mesh(data));
  parts_->expect_shardable(model);
  expect_own_memory(model);
  std::set<const Module*> named;
  for (const std::string& pattern : blocks) {
    for (const auto& block : modules_matching(model, pattern)) named.insert(block.get());
  }
  parts_->engine =
      std::make_shared<ShardingEngine>(data, data.grid().whole_axis(0), data.grid().all_axes(), 1);
  // Inner modules first, and in an order that all ranks share.
  std::vector<std::shared_ptr<Module>> modules = model.modules(false);
  std::ranges::reverse(modules);
  for (const auto& module : modules) {
    if (named.erase(module.get()) > 0) parts_->add_site(*module);
  }
  parts_->add_site(model);
  for (const auto& entry : model.named_parameters())
    parts_->shards[entry.key()] = parts_->owners.at(entry.value().unsafeGetTensorImpl()).second;
  const std::scoped_lock lock(gatherers().mutex);
  for (const auto& [module, site] : parts_->sites)
    gatherers().by_module[module] = {parts_->engine, site,
                                     module == &model ? parts_->leaves : nullptr};
}

ShardedModel::~ShardedModel() {
  const std::scoped_lock lock(gatherers().mutex);
  for (const auto& [module, site] : parts_->sites) gatherers().by_module.erase(module);
}

const Tensors& ShardedModel::named_parameters() const { return parts_->shards; }

std::vector<at::Tensor> ShardedModel::parameters() const {
  std::vector<at::Tensor> shards;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& [name, shard] : parts_->shards) {
    if (seen.insert(shard.unsafeGetTensorImpl()).second) shards.push_back(shard);
  }
  return shards;
}

at::Tensor with_gathered(const Module& module, const std::function<at::Tensor()>& call) {
  const Gatherer gatherer = gatherer_of(module);
  if (!gatherer.site) return call();
  gatherer.engine->enter(gatherer.site);
  at::Tensor output;
  try {
    output = call();
    // A view of a gathered weight would outlive its memory.
    const auto holds_output = [&](const auto& unit) { return unit->holds_memory_of(output); };
    if (std::ranges::any_of(gatherer.site->units, holds_output)) output = output.clone();
  } catch (const std::exception&) {
    gatherer.engine->leave(gatherer.site, {});
    throw;
  }
  gatherer.engine->leave(gatherer.site, {output});
  if (gatherer.leaves && output.requires_grad())
    output.register_hook(
        [leaves = gatherer.leaves](const at::Tensor&) { follow_zero_grad(*leaves); });
  return output;
}

}  // namespace shardwright::api
