#include "shardwright/runtime/head/deferred_scores.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

using ScoreStep = ScoreTransform::Step;

// Whether a tensor's other dimensions step over whole rows of `count` classes.
bool has_rows_along(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t dim, int64_t count) {
  for (int64_t other = 0; other < std::ssize(sizes); ++other) {
    if (other != dim && sizes[other] > 1 && strides[other] % count != 0) return false;
  }
  return sizes[dim] == count && strides[dim] == 1;
}

// Views a vector that has an entry for each row of a shard's memory as the shard views those rows.
at::Tensor by_rows_of(const at::Tensor& entries, const at::Tensor& shard, int64_t dim) {
  Shape sizes = shard.sizes().vec();
  Shape strides = shard.strides().vec();
  for (int64_t& stride : strides) stride /= shard.size(dim);
  sizes.erase(sizes.begin() + dim);
  strides.erase(strides.begin() + dim);
  return entries.as_strided(sizes, strides,
                            shard.numel() == 0 ? 0 : shard.storage_offset() / shard.size(dim));
}

std::optional<double> number_in(const c10::IValue& value) {
  if (value.isTensor() && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) return {};
  const at::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
  return number.isComplex() ? std::nullopt : std::optional(number.toDouble());
}

std::optional<ScoreStep> step_of(Invocation& call) {
  const at::Tensor& scores = call.operands[0].tensor;
  const std::string name = aten_name(call.info.handle);
  const at::ScalarType type = scores.scalar_type();
  if (name == "clone") return ScoreStep{ScoreStep::Kind::kCast, type};
  if (name == "tanh") return ScoreStep{ScoreStep::Kind::kTanh, type};
  if (name == "mul" || name == "div") {
    const std::optional<double> number = number_in(call.slot(1));
    if (!number) return {};
    return ScoreStep{name == "mul" ? ScoreStep::Kind::kMultiply : ScoreStep::Kind::kDivide, type,
                     *number};
  }
  if (name != "_to_copy") return {};
  const at::ScalarType target = call.argument("dtype").toOptional<at::ScalarType>().value_or(type);
  const bool stays = call.argument("device").toOptional<c10::Device>().value_or(scores.device()) ==
                         scores.device() &&
                     !call.argument("pin_memory").toOptional<bool>().value_or(false);
  if (!stays || !at::isFloatingType(target) || c10::elementSize(target) < 2) return {};
  const bool widens = target == at::kFloat && scores.element_size() == 2;
  return ScoreStep{widens ? ScoreStep::Kind::kWiden : ScoreStep::Kind::kCast, target};
}

}  // namespace

void HeadGradients::post(const ScoreGradient& gradient) {
  // What a backward pass has left that did not get to the head.
  if (const int task = torch::autograd::get_current_graph_task_id();
      std::exchange(graph_task, task) != task) {
    posted.clear();
  }
  const auto alike = std::ranges::find(posted, gradient.transform, &ScoreGradient::transform);
  alike == posted.end() ? posted.push_back(gradient) : alike->add(gradient);
}

std::vector<ScoreGradient> HeadGradients::take() {
  if (graph_task != torch::autograd::get_current_graph_task_id()) posted.clear();
  return std::exchange(posted, {});
}

DeferredScores* DeferredScores::of(const at::Tensor& tensor) {
  const DistributedImpl* impl = distributed_impl(tensor);
  return impl != nullptr ? dynamic_cast<DeferredScores*>(impl->pending_shard_if_any().get())
                         : nullptr;
}

bool DeferredScores::is_written(const at::Tensor& tensor) {
  const DeferredScores* own = of(tensor);
  return own != nullptr && (distributed_impl(tensor)->alias_group()->stamp() != own->stamp_ ||
                            (own->writes_ && own->writes_->is_written()));
}

int64_t DeferredScores::class_dim_of(const at::Tensor& tensor) {
  for (int64_t dim = tensor.dim(); dim-- > 0;) {
    if (behind(tensor, dim)) return dim;
  }
  return -1;
}

std::shared_ptr<DeferredScores> DeferredScores::behind(const at::Tensor& tensor, int64_t dim) {
  const DeferredScores* own = of(tensor);
  if (own == nullptr) return nullptr;
  const DistributedImpl& impl = *distributed_impl(tensor);
  const Factor& classes = own->head->classes;
  if (!own->head->weights) return nullptr;
  const bool is_intact = impl.local_so_far().is_alias_of(own->shard_) && !is_written(tensor) &&
                         tensor.dtype() == own->shard_.dtype() && !tensor.is_neg();
  const LayoutRef layout = impl.distribution();
  if (!is_intact || tensor.numel() == 0 || tensor.storage_offset() % classes.extent != 0 ||
      !has_rows_along(tensor.sizes(), tensor.strides(), dim, classes.extent) ||
      layout->dims()[dim] != DimLayout{classes} || !layout->pending().empty()) {
    return nullptr;
  }
  return std::static_pointer_cast<DeferredScores>(impl.pending_shard_if_any());
}

at::Tensor DeferredScores::head_rows_of(const at::Tensor& tensor, int64_t dim) const {
  return by_rows_of(head_rows_, distributed_impl(tensor)->local_so_far(), dim);
}

at::Tensor DeferredScores::compute_rows_of(const at::Tensor& tensor, int64_t dim) const {
  const CompletingShard plain;
  const at::Tensor rows = at::embedding(head->hidden, head_rows_of(tensor, dim).contiguous());
  const at::Tensor logits = at::linear(rows, head->weights->weight, head->weights->bias);
  return transform.apply(logits).to(tensor.scalar_type()).movedim(-1, dim);
}

at::Tensor DeferredScores::attach(const std::shared_ptr<DeferredScores>& own,
                                  const LayoutRef& layout, const DeviceMesh& mesh,
                                  const Shape& strides) {
  at::Tensor tensor = wrap(own->shard_, layout, mesh, own->shard_.device(), strides);
  DistributedImpl& impl = *distributed_impl(tensor);
  impl.set_pending_shard(own);
  own->stamp_ = impl.alias_group()->stamp();
  const std::scoped_lock lock(own->head->mutex);
  own->head->scores.push_back(own);
  if (own->head->is_read) own->complete();
  return tensor;
}

at::Tensor DeferredScores::begin(const std::shared_ptr<HeadCall>& call, const LayoutRef& layout,
                                 const DeviceMesh& mesh) {
  const auto own = std::make_shared<DeferredScores>();
  const Shape sizes{call->hidden.size(0), call->own_classes.size()};
  own->head = call;
  own->shard_ = shard_without_memory(sizes, {sizes[1], 1}, call->hidden.options());
  own->head_rows_ = at::arange(sizes[0], call->hidden.options().dtype(at::kLong));
  own->compute_ = [call] {
    call->gradients->tiles.forget_parked();
    return at::linear(call->hidden, call->weights->weight, call->weights->bias);
  };
  return attach(own, layout, mesh, contiguous_strides(layout->shape()));
}

at::Tensor DeferredScores::derive(const at::Tensor& source, at::ScalarType type,
                                  const Shape& strides,
                                  std::function<at::Tensor(const at::Tensor&)> compute) {
  const DistributedImpl& impl = *distributed_impl(source);
  const int64_t dim = class_dim_of(source);
  const std::shared_ptr<DeferredScores> parent = behind(source, dim);
  const at::Tensor& shard = impl.local_so_far();
  const auto own = std::make_shared<DeferredScores>();
  own->head = parent->head;
  own->transform = parent->transform;
  own->shard_ = shard_without_memory(shard.sizes(), strides_in_order_of(shard.sizes(), strides),
                                     shard.options().dtype(type));
  own->head_rows_ = parent->head_rows_.new_empty({shard.numel() / shard.size(dim)});
  by_rows_of(own->head_rows_, own->shard_, dim).copy_(parent->head_rows_of(source, dim));
  own->compute_ = [parent, shard, compute = std::move(compute)] { return compute(shard); };
  return attach(own, impl.distribution(), impl.mesh(), strides);
}

// All are computed together, since the reader may write to what the others are made of.
void DeferredScores::complete() {
  if (is_complete_) return;
  const std::shared_ptr<HeadCall> call = head;
  const std::scoped_lock lock(call->mutex);
  const CompletingShard plain;
  for (const std::weak_ptr<DeferredScores>& known : call->scores) {
    const std::shared_ptr<DeferredScores> own = known.lock();
    if (!own || own->is_complete_) continue;
    give_values(own->shard_, own->compute_());
    own->compute_ = nullptr;
    own->writes_ = std::make_unique<WriteWatch>(own->shard_);
    own->writes_->follow_aliases(true);
    own->is_complete_ = true;
  }
  call->is_read = true;
  // Later losses take the values, but for two cases. One rank alone may have read its shard, and
  // the others would wait for its collectives. And a checkpoint must repeat a loss as it first ran.
  if (!call->classes.is_split() && !call->has_fused_loss) call->weights.reset();
}

bool run_deferred(Invocation& call) {
  const at::Tensor scores = call.operands[0].tensor;
  const DeferredScores* source = DeferredScores::of(scores);
  const int64_t dim = source != nullptr ? DeferredScores::class_dim_of(scores) : -1;
  if (dim < 0 || source->peak.defined()) return false;
  const std::optional<ScoreStep> step = step_of(call);
  const auto position = call.index_of("memory_format");
  const at::MemoryFormat format = position && !call.slot(*position).isNone()
                                      ? call.slot(*position).toMemoryFormat()
                                      : at::MemoryFormat::Preserve;
  const Shape strides = format == at::MemoryFormat::Preserve
                            ? dense_strides_of(scores)
                            : contiguous_strides(scores.sizes().vec());
  if (!step || (format != at::MemoryFormat::Preserve && format != at::MemoryFormat::Contiguous) ||
      !has_rows_along(scores.sizes(), strides, dim, scores.size(dim))) {
    return false;
  }
  // A few rows, such as each sample's last, may be kept, and must not keep the head's weight.
  const int64_t row_count = scores.numel() / scores.size(dim);
  if (!source->is_complete() && 2 * row_count <= source->head->row_count &&
      row_count < source->head->hidden.size(1)) {
    const DistributedImpl& impl = *call.operands[0].impl;
    const at::Tensor values = step->apply(source->compute_rows_of(scores, dim));
    call.set_results(wrap(values, impl.distribution(), impl.mesh(), scores.device(), strides));
    return true;
  }
  at::Tensor result =
      DeferredScores::derive(scores, step->type, strides, [step = *step](const at::Tensor& shard) {
        const at::Tensor values = step.apply(shard);
        return values.is_same(shard) ? shard.clone() : values;
      });
  if (step->kind != ScoreStep::Kind::kCast || step->type != scores.scalar_type())
    DeferredScores::of(result)->transform.steps.push_back(*step);
  call.set_results(std::move(result));
  return true;
}

}  // namespace shardwright
