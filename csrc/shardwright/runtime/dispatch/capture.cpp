#include "shardwright/runtime/dispatch/capture.h"

#include <ATen/Functions.h>

namespace shardwright {
namespace {

thread_local Capture* current_capture = nullptr;

}  // namespace

Capture::Capture(const DeviceMesh& own_mesh)
    : mesh_(own_mesh), previous_(std::exchange(current_capture, this)) {}

Capture::~Capture() { current_capture = previous_; }

Capture* Capture::current() { return current_capture; }

at::Tensor Capture::tracing_tensor(const at::Tensor& tensor, Role role, bool keep_data) {
  // A copy, because a forward pass may write to anything, even a weight.
  at::Tensor local = keep_data ? tensor.detach().clone()
                               : at::empty_like(tensor, tensor.options().device(at::kMeta));
  const c10::Device device = local.is_meta() ? mesh_.device() : local.device();
  at::Tensor result = wrap_replicated(std::move(local), mesh_, device);
  result.set_requires_grad(tensor.requires_grad());
  Graph::Value& value = graph_.values[value_of(result)];
  value.is_parameter = role == Role::kParameter;
  value.is_batch = role == Role::kBatch;
  value.is_trained = value.is_parameter && tensor.requires_grad();
  return result;
}

int Capture::value_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return -1;
  const bool is_plain = distributed_impl(tensor) == nullptr;
  if (const auto known = values_.find(tensor.unsafeGetTensorImpl()); known != values_.end()) {
    return known->second;
  }
  const int value = static_cast<int>(graph_.values.size());
  graph_.values.push_back({type_of(tensor)});
  if (!is_plain) {
    values_[tensor.unsafeGetTensorImpl()] = value;
    seen_.emplace_back(tensor.getIntrusivePtr());
  }
  return value;
}

int Capture::known_value_of(const at::Tensor& tensor) const {
  const auto known = values_.find(tensor.unsafeGetTensorImpl());
  return known == values_.end() ? -1 : known->second;
}

void Capture::add(Graph::Node node, const std::vector<at::Tensor>& operands,
                  const at::Tensor& result) {
  add(std::move(node), operands, std::vector{result});
}

void Capture::add(Graph::Node node, const std::vector<at::Tensor>& operands,
                  const std::vector<at::Tensor>& results) {
  for (const at::Tensor& operand : operands) node.operands.push_back(value_of(operand));
  for (const at::Tensor& result : results) {
    values_.erase(result.unsafeGetTensorImpl());
    node.results.push_back(value_of(result));
  }
  graph_.nodes.push_back(std::move(node));
}

void Capture::record(Invocation& call, void (*run)(Invocation&)) {
  Graph::Node node{
      call.info.name,   call.describe(), {}, {}, {}, call.info.kind == OperatorInfo::Kind::kView,
      call.needs_data()};
  // Attention with dropout is carried out by other operators, which are recorded in its place.
  node.is_random = call.info.is_random && call.info.name != "aten::scaled_dot_product_attention";
  if (call.info.rule != nullptr) node.signature = signature_of(*call.info.rule, node.call);
  node.call.inference = nullptr;
  for (const Operand& operand : call.operands) node.operands.push_back(value_of(operand.tensor));
  const size_t first_inner_node = graph_.nodes.size();
  run(call);
  // An operator that was carried out by others is described by them.
  if (graph_.nodes.size() > first_inner_node) return;
  for (size_t index = 0; index < call.slot_count(); ++index) {
    const c10::IValue& slot = call.slot(index);
    if (!slot.isTensor() && !slot.isTensorList()) continue;
    for (const at::Tensor& result :
         slot.isTensor() ? std::vector{slot.toTensor()} : slot.toTensorVector()) {
      // A result is a new value even if the operator wrote it in place.
      values_.erase(result.unsafeGetTensorImpl());
      node.results.push_back(value_of(result));
    }
  }
  if (node.signature && node.signature->results.size() != node.results.size())
    node.signature.reset();
  graph_.nodes.push_back(std::move(node));
}

}  // namespace shardwright
