#include "shardwright/runtime/loss/tape.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>

#include <unordered_set>

#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {

at::Tensor take_ranges(const at::Tensor& tensor, int64_t dim, const std::vector<Range>& ranges) {
  if (ranges.empty()) return tensor.narrow(dim, 0, 0);
  Tensors parts;
  for (const Range& range : ranges) parts.push_back(tensor.narrow(dim, range.begin, range.size()));
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

bool draws_random_numbers(const OperatorCall& call) {
  if (call.is({"scaled_dot_product_attention"})) return call.argument("dropout_p").toDouble() > 0;
  return call.info().is_random;
}

int LossTape::add_value(Value value) {
  values_.push_back(std::move(value));
  return static_cast<int>(values_.size()) - 1;
}

int LossTape::add_input(Input input, const at::Tensor& like) {
  const at::Tensor meta = meta_like(like).clone().set_requires_grad(input.piece.requires_grad());
  inputs_.push_back(std::move(input));
  return value_of_input_.emplace_back(add_value({meta, {}}));
}

int LossTape::add_constant(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return add_value({tensor, tensor});
  // The loss may write to it later.
  const at::Tensor copy = tensor.detach().clone();
  return add_value({copy.dim() == 0 && copy.is_cpu() ? copy : meta_like(copy), copy});
}

std::vector<int> LossTape::add_call(const OperatorCall& call, std::vector<int> operands) {
  Tensors metas;
  for (const int operand : operands) metas.push_back(meta(operand));
  if (call.info().writes && !metas[0].is_meta())
    metas[0] = values_[operands[0]].meta = meta_like(metas[0]);
  std::vector<int> results;
  for (const at::Tensor& result : call.on_meta(metas).run())
    results.push_back(result.defined() ? add_value({result, {}}) : -1);
  calls_.push_back({call.on(metas), std::move(operands), results, at::GradMode::is_enabled()});
  return results;
}

void LossTape::finish(int result) {
  result_ = result;
  // By memory, so that a write through a view counts for its base.
  const auto memory_of = [&](int value) { return meta(value).storage().unsafeGetStorageImpl(); };
  std::unordered_set<const void*> needed{memory_of(result)};
  const auto is_needed = [&](int value) { return value >= 0 && needed.contains(memory_of(value)); };
  std::vector<Entry> calls;
  for (size_t index = calls_.size(); index-- > 0;) {
    if (std::ranges::none_of(calls_[index].results, is_needed)) continue;
    for (const int operand : calls_[index].operands) needed.insert(memory_of(operand));
    calls.push_back(std::move(calls_[index]));
  }
  calls_.assign(calls.rbegin(), calls.rend());
  std::vector<Input> inputs = std::exchange(inputs_, {});
  const std::vector<int> values = std::exchange(value_of_input_, {});
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!is_needed(values[index])) continue;
    inputs_.push_back(std::move(inputs[index]));
    value_of_input_.push_back(values[index]);
  }
}

std::optional<std::string> LossTape::random_call() const {
  for (const Entry& entry : calls_) {
    if (draws_random_numbers(entry.call)) return entry.call.info().name;
  }
  return std::nullopt;
}

void LossTape::drop_pieces() {
  for (Input& input : inputs_) input.piece.reset();
}

at::Tensor LossTape::run(const Tensors& inputs) const {
  // The casts are on the tape.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensors tensors;
  for (const Value& value : values_) tensors.push_back(value.constant);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const int value = value_of_input_.at(index);
    tensors[value] = with_strides(inputs[index], meta(value).strides());
  }
  for (const Entry& entry : calls_) {
    const at::AutoGradMode mode(entry.has_gradients);
    Tensors operands;
    for (const int operand : entry.operands) operands.push_back(tensors[operand]);
    const Tensors results = entry.call.on(operands).run();
    for (size_t index = 0; index < results.size(); ++index) {
      if (entry.results.at(index) >= 0) tensors[entry.results[index]] = results[index];
    }
  }
  return tensors[result_];
}

}  // namespace shardwright
