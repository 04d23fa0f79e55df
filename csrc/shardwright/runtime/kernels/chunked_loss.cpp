#include "shardwright/runtime/kernels/chunked_loss.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"

namespace shardwright {
namespace {

// The summed loss of some logits, and its gradient if that is wanted.
std::pair<at::Tensor, at::Tensor> loss_and_gradient(const at::Tensor& logits,
                                                    const at::Tensor& target, int64_t ignored,
                                                    bool wants_gradient) {
  const at::AutoGradMode mode(wants_gradient);
  // These sums are not the loss that a step weighs its micro-batches by.
  const LabelCounter elsewhere;
  const at::Tensor leaf = logits.detach().set_requires_grad(wants_gradient);
  const at::Tensor loss = at::cross_entropy_loss(leaf.to(at::toOpMathType(leaf.scalar_type())),
                                                 target, {}, at::Reduction::Sum, ignored);
  return {loss.detach(), wants_gradient ? torch::autograd::grad({loss}, {leaf})[0] : at::Tensor()};
}

void accumulate(at::Tensor& total, const at::Tensor& term) {
  total = total.defined() ? total.add_(term) : term;
}

// Where replicas or cp split the rows, a chunk takes some from each rank, so that none moves.
class RowChunks {
 public:
  RowChunks(const at::Tensor& hidden, int64_t size) : size_(size), most_rows_(hidden.size(0)) {
    const DistributedImpl* impl = distributed_impl(hidden);
    if (impl == nullptr) return;
    const Mesh& grid = impl->mesh().grid();
    rows_ = split_before(impl->distribution()->dims()[0], grid.parts_besides({grid.whole_axis(0)}));
    if (!is_split(rows_)) return;
    mesh_ = &impl->mesh();
    most_rows_ = largest_local_extent(rows_);
  }

  int64_t count() const { return std::max<int64_t>((most_rows_ + size_ - 1) / size_, 1); }

  // What `chunk` takes.
  at::Tensor own_rows(const at::Tensor& tensor) const {
    return mesh_ == nullptr ? tensor : to_local(tensor, *mesh_, laid_out(tensor, rows_));
  }

  at::Tensor chunk(const at::Tensor& own, int64_t index) const {
    at::Tensor rows = own.slice(0, index * size_, (index + 1) * size_);
    if (mesh_ == nullptr) return rows;
    const Parts parts = parts_of(rows_);
    Shape sizes;
    Coordinate coordinate = mesh_->coordinate();
    for (int position = 0; position < position_count(parts); ++position) {
      move_to(coordinate, parts, position);
      sizes.push_back(
          std::clamp<int64_t>(local_extent(rows_, coordinate) - index * size_, 0, size_));
    }
    return from_local(rows, *mesh_, laid_out(rows, {sized_factor(parts, sizes)}));
  }

  at::Tensor joined(std::vector<at::Tensor> chunks) const {
    if (mesh_ == nullptr) return at::cat(chunks);
    const std::vector<Pending> pending = layout_of(chunks[0])->pending();
    const LayoutRef layout = laid_out(chunks[0], rows_)->with_pending(pending);
    for (at::Tensor& part : chunks)
      part =
          to_local(part, *mesh_, laid_out(part, layout_of(part)->dims()[0])->with_pending(pending));
    return from_local(at::cat(chunks), *mesh_, layout);
  }

 private:
  static LayoutRef laid_out(const at::Tensor& tensor, DimLayout rows) {
    std::vector<DimLayout> dims = Layout::replicated(tensor.sizes())->dims();
    dims[0] = std::move(rows);
    return Layout::make(std::move(dims));
  }

  int64_t size_;
  int64_t most_rows_;
  DimLayout rows_;
  const DeviceMesh* mesh_ = nullptr;
};

struct ChunkedSum : torch::autograd::Function<ChunkedSum> {
  struct Request {
    at::Tensor target;
    int64_t ignored = 0;
    int64_t chunk_rows = 0;
    bool has_graph = false;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const Request& request) {
    const auto wants = [&](const at::Tensor& input) {
      return request.has_graph && input.defined() && input.requires_grad();
    };
    const bool wants_bias = wants(bias.value_or(at::Tensor()));
    at::Tensor total;
    at::Tensor weight_gradient;
    at::Tensor bias_gradient;
    std::vector<at::Tensor> hidden_gradients;
    const RowChunks chunks(hidden, request.chunk_rows);
    const at::Tensor own_hidden = chunks.own_rows(hidden);
    const at::Tensor own_target = chunks.own_rows(request.target);
    for (int64_t index = 0; index < chunks.count(); ++index) {
      const at::Tensor rows = chunks.chunk(own_hidden, index);
      const auto [loss, gradient] =
          loss_and_gradient(at::linear(rows, weight, bias), chunks.chunk(own_target, index),
                            request.ignored, wants(hidden) || wants(weight) || wants_bias);
      accumulate(total, loss);
      if (wants(hidden)) hidden_gradients.push_back(gradient.mm(weight));
      if (wants_bias)
        accumulate(bias_gradient, gradient.sum(0, false, at::toOpMathType(gradient.scalar_type())));
      if (!wants(weight)) continue;
      if (weight_gradient.defined() && weight_gradient.dtype() == gradient.dtype() &&
          rows.dtype() == gradient.dtype()) {
        weight_gradient.addmm_(gradient.t(), rows);
      } else {
        accumulate(weight_gradient,
                   gradient.t().mm(rows).to(at::toOpMathType(gradient.scalar_type())));
      }
    }
    context->saved_data["gradients"] = c10::List<std::optional<at::Tensor>>(
        {wants(hidden) ? std::optional(chunks.joined(hidden_gradients)) : std::nullopt,
         wants(weight) ? std::optional(weight_gradient) : std::nullopt,
         wants_bias ? std::optional(bias_gradient) : std::nullopt});
    return total;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& outer) {
    // They are scaled in place, so that there is never a second gradient of the weight.
    const c10::IValue saved = std::exchange(context->saved_data["gradients"], {});
    TORCH_CHECK(!saved.isNone() && !at::GradMode::is_enabled(),
                "the chunked loss can be differentiated only once");
    torch::autograd::variable_list gradients;
    for (const c10::IValue& gradient : saved.toListRef()) {
      gradients.push_back(gradient.isNone() ? at::Tensor() : gradient.toTensor().mul_(outer[0]));
    }
    gradients.emplace_back();
    return gradients;
  }
};

}  // namespace

at::Tensor chunked_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                 const std::optional<at::Tensor>& bias, const at::Tensor& target,
                                 int64_t ignored, const std::optional<at::Tensor>& divisor,
                                 int64_t chunk_rows) {
  TORCH_CHECK_VALUE(
      chunk_rows > 0 && hidden.dim() == 2 && target.dim() == 1 && target.size(0) == hidden.size(0),
      "the chunked loss needs one target for each row, but got ", hidden.sizes(), " and ",
      target.sizes());
  // A plain operand must get a plain gradient, even beside distributed ones.
  for (const at::Tensor& operand : {hidden, weight, bias.value_or(weight)}) watch_gradient(operand);
  const at::Tensor sum = ChunkedSum::apply(
      hidden, weight, bias,
      ChunkedSum::Request{target, ignored, chunk_rows, at::GradMode::is_enabled()});
  const at::Tensor count = (target != ignored).sum();
  // With no live label the loss is NaN, as in one process, and the gradient zero.
  at::Tensor loss = divisor ? sum / *divisor : at::where(count == 0, NAN, sum / count.clamp_min(1));
  if (LabelCounter* counter = LabelCounter::current()) {
    counter->counts.push_back(count);
    counter->last_loss = loss;
    counter->saw_only_means = counter->saw_only_means && !divisor;
  }
  return loss;
}

}  // namespace shardwright
