#include "shardwright/runtime/pipeline/stage_graph.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <unordered_set>

namespace shardwright {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::edge_list;
using autograd::Node;
using autograd::variable_list;

// torch has changed the kind of pointer that holds a node.
template <typename Kind, typename Pointer = decltype(Edge::function), typename... Arguments>
Pointer make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Kind>(std::forward<Arguments>(arguments)...);
  }
}

// Where the graph ends for a tensor from an earlier stage.
struct StageInput final : Node {
  explicit StageInput(std::shared_ptr<at::Tensor> place) : gradient(std::move(place)) {}

  variable_list apply(variable_list&& gradients) override {
    *gradient = std::move(gradients)[0];
    return {};
  }

  std::shared_ptr<at::Tensor> gradient;
};

struct WithGradient final : autograd::FunctionPreHook {
  explicit WithGradient(std::function<void(const at::Tensor&)> function)
      : use(std::move(function)) {}

  variable_list operator()(const variable_list& gradients) override {
    // The node may outlive the pass, and must not keep what this holds.
    if (const auto own = std::exchange(use, {}); own && gradients[0].defined()) own(gradients[0]);
    return gradients;
  }

  std::function<void(const at::Tensor&)> use;
};

bool is_transpose(const Node* node) {
  return dynamic_cast<const autograd::generated::TBackward0*>(node) != nullptr;
}

// These nodes keep no tensors, so they can run later, and need no weights to be gathered.
bool leads_only_to_a_leaf(const Node* node) {
  while (is_transpose(node) ||
         dynamic_cast<const autograd::generated::ToCopyBackward0*>(node) != nullptr)
    node = node->next_edge(0).function.get();
  return dynamic_cast<const autograd::AccumulateGrad*>(node) != nullptr;
}

bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

// The `.grad` that a product can add to in place, as the product sees it, if nobody would notice.
// That saves writing and reading a tensor of the weight's size.
at::Tensor sum_behind(const Edge& weight, const at::Tensor& input) {
  Node* const first = weight.function.get();
  auto* const leaf = dynamic_cast<autograd::AccumulateGrad*>(
      is_transpose(first) ? first->next_edge(0).function.get() : first);
  if (leaf == nullptr || has_hooks(*first) || has_hooks(*leaf) ||
      leaf->tensor_post_acc_grad_hooks())
    return {};
  const at::Tensor& sum = leaf->variable.grad();
  if (!sum.defined() || sum.is_sparse() || sum.requires_grad() ||
      distributed_impl(sum) != nullptr || distributed_impl(input) != nullptr) {
    return {};
  }
  return is_transpose(first) ? sum.t() : sum;
}

// The half of a product's backward pass that leads to its weight.
struct WeightGradient final : Node {
  // With the product's own number, so that each gradient is added up before the next is made.
  WeightGradient(uint64_t sequence_number, const Edge& weight, at::Tensor product_input,
                 at::Scalar product_factor)
      : Node(sequence_number, {weight}),
        input(std::move(product_input)),
        factor(std::move(product_factor)) {}

  variable_list apply(variable_list&& gradients) override {
    const at::Tensor gradient = std::move(gradients)[0];
    const at::Tensor kept = std::exchange(input, {});
    if (const at::Tensor sum = sum_behind(next_edge(0), kept);
        sum.defined() && distributed_impl(gradient) == nullptr) {
      sum.addmm_(kept.t(), gradient, 1, factor);
      return {at::Tensor()};
    }
    // In the weight's own memory order.
    const at::Tensor result = is_transpose(next_edge(0).function.get()) ? gradient.t().mm(kept).t()
                                                                        : kept.t().mm(gradient);
    return {factor.equal(1) ? result : result.mul(factor)};
  }

  at::Tensor input;
  at::Scalar factor;
};

// The left operand of a product, and what its result is multiplied by.
std::pair<const autograd::SavedVariable*, at::Scalar> product_of(const Node& node) {
  if (const auto* product = dynamic_cast<const autograd::generated::MmBackward0*>(&node))
    return {&product->self_, 1};
  if (const auto* product = dynamic_cast<const autograd::generated::AddmmBackward0*>(&node))
    return {&product->mat1_, product->alpha};
  return {nullptr, 1};
}

void run_engine(const edge_list& roots, const variable_list& gradients) {
  if (roots.empty()) return;
  // Gradients have the types that the forward pass gave them.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  autograd::Engine::get_default_engine().execute(roots, gradients, false, false, true);
}

}  // namespace

struct StageGraph::Products {
  edge_list nodes;
  variable_list gradients;
  // Autograd has a thread for each device.
  std::mutex mutex;
};

void StageGraph::enter(StageMessage& inputs) {
  for (size_t index = 0; index < inputs.tensors.size(); ++index) {
    const auto& place = input_gradients_.emplace_back(std::make_shared<at::Tensor>());
    if (inputs.wants_gradient[index])
      autograd::create_gradient_edge(inputs.tensors[index], make_node<StageInput>(place));
  }
}

void StageGraph::leave(StageMessage& outputs) {
  outputs.wants_gradient.clear();
  for (const at::Tensor& tensor : outputs.tensors) {
    const bool wants = at::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
    outputs.wants_gradient.push_back(wants);
    outputs_.push_back(wants ? autograd::impl::gradient_edge(tensor) : Edge());
  }
}

// Cuts a product's edge to its weight, so that it computes its input's gradient alone.
void StageGraph::split_product(Node& node, bool defers_weights) {
  const auto [input, factor] = product_of(node);
  // A tensor that is recomputed or offloaded cannot be fetched twice.
  if (input == nullptr || input->has_hooks()) return;
  Edge& weight = node.next_edges().back();
  if (!leads_only_to_a_leaf(weight.function.get())) return;
  const at::Tensor left = input->unpack();
  // It may be a gathered weight itself, whose memory would be gone by then.
  const Node* origin = (left.is_view() ? left._base().grad_fn() : left.grad_fn()).get();
  if (defers_weights && (origin == nullptr || leads_only_to_a_leaf(origin))) return;
  const at::Tensor kept = left.variable_data();
  if (!kept.is_floating_point() || kept.is_sparse()) return;
  if (defers_weights) {
    const auto later =
        make_node<WeightGradient>(node.sequence_nr(), std::exchange(weight, {}), kept, factor);
    node.add_pre_hook(
        std::make_unique<WithGradient>([products = products_, later](const at::Tensor& gradient) {
          const std::scoped_lock lock(products->mutex);
          products->nodes.emplace_back(later, later->add_input_metadata(gradient));
          products->gradients.push_back(gradient);
        }));
  } else if (const at::Tensor sum = sum_behind(weight, kept); sum.defined()) {
    weight = {};
    node.add_pre_hook(
        std::make_unique<WithGradient>([sum, kept, factor](const at::Tensor& gradient) {
          sum.addmm_(kept.t(), gradient, 1, factor);
        }));
  }
}

void StageGraph::split_products(const edge_list& roots, bool defers_weights) {
  const at::NoGradGuard no_grad;
  products_ = std::make_shared<Products>();
  std::unordered_set<const Node*> seen{nullptr};
  std::vector<Node*> waiting;
  for (const Edge& root : roots) waiting.push_back(root.function.get());
  while (!waiting.empty()) {
    Node* const node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    split_product(*node, defers_weights);
    for (const Edge& edge : node->next_edges()) waiting.push_back(edge.function.get());
  }
}

StageMessage StageGraph::run_backward(const std::vector<at::Tensor>& gradients,
                                      WeightProducts products) {
  edge_list roots;
  variable_list root_gradients;
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (!gradients[index].defined() || !outputs_.at(index).is_valid()) continue;
    roots.push_back(outputs_[index]);
    root_gradients.push_back(gradients[index]);
  }
  outputs_.clear();
  if (products != WeightProducts::kLeaveAlone)
    split_products(roots, products == WeightProducts::kDefer);
  run_engine(roots, root_gradients);
  StageMessage result{.wants_gradient = std::vector<bool>(input_gradients_.size())};
  for (const auto& gradient : std::exchange(input_gradients_, {}))
    result.tensors.push_back(std::exchange(*gradient, {}));
  return result;
}

void StageGraph::run_weight_gradients() {
  const std::shared_ptr<Products> products = std::move(products_);
  run_engine(products->nodes, products->gradients);
}

}  // namespace shardwright
