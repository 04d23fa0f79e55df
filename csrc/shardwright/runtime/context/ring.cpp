#include "shardwright/runtime/context/ring.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <cmath>

namespace shardwright {
namespace {

// From (tokens, rows, heads, ...) to the order that kernels count in.
at::Tensor heads_first(const at::Tensor& tensor) { return tensor.movedim(0, 2); }

QueryKeyValue for_kernels(const at::Tensor& queries, const at::Tensor& keys) {
  const int64_t width = queries.size(3);
  return {heads_first(queries), heads_first(keys.slice(3, 0, width)),
          heads_first(keys.slice(3, width))};
}

at::TensorOptions in_full_precision(const at::Tensor& tensor) {
  return tensor.options().dtype(at::toOpMathType(tensor.scalar_type()));
}

}  // namespace

Ring::Ring(const DeviceMesh& mesh, const Parts& parts, Shape key_counts,
           std::shared_ptr<const Tiling> tiling, const Scoring& scoring)
    : group_(mesh.group_along(parts)),
      ranks_(mesh.grid().ranks_along(parts, mesh.coordinate())),
      own_(position_in(parts, mesh.coordinate())),
      key_counts_(std::move(key_counts)),
      tiling_(std::move(tiling)),
      scoring_(scoring) {}

Arriving Ring::pass_on(const at::Tensor& tensor, int step) const {
  if (size() == 1) return [tensor] { return tensor; };
  Shape shape = tensor.sizes().vec();
  shape[0] = key_counts_[source_at(step + 1)];
  at::Tensor next = at::empty(shape, tensor.options());
  std::vector<Message> sent;
  std::vector<Message> received;
  Group::add_message(sent, ranks_[(own_ + 1) % size()], tensor);
  Group::add_message(received, ranks_[source_at(1)], next);
  return [next, wait = group_.start_exchange("permute", sent, received, next.slice(0, 0, 0))] {
    wait();
    return next;
  };
}

Attended Ring::attend(const at::Tensor& queries, const at::Tensor& keys,
                      const at::Tensor& sinks) const {
  Shape shape = queries.sizes().vec();
  shape[3] = keys.size(3) - queries.size(3);
  const at::Tensor result = at::zeros(shape, in_full_precision(queries));
  const at::Tensor log_sum = at::full(queries.sizes().slice(0, 3), -INFINITY, result.options());
  if (sinks.defined()) log_sum.copy_(sinks);
  at::Tensor current = keys;
  for (int step = 0; step < size(); ++step) {
    const Arriving next = step + 1 < size() ? pass_on(current, step) : Arriving();
    for (const Tile& tile : (*tiling_)[source_at(step)]) {
      if (queries.numel() == 0) break;
      attend_to_tile(for_kernels(queries, current), tile, scoring_,
                     {heads_first(result), heads_first(log_sum)});
    }
    if (next) current = next();
  }
  // A query that sees nothing gives zeros, and its weights must come out as zeros again.
  return {result.to(queries.scalar_type()), log_sum.masked_fill_(log_sum.isneginf(), 0)};
}

std::pair<at::Tensor, at::Tensor> Ring::gradients(const at::Tensor& queries, const at::Tensor& keys,
                                                  const Attended& total,
                                                  const at::Tensor& result_gradient) const {
  const at::Tensor of_queries = at::zeros(queries.sizes(), in_full_precision(queries));
  at::Tensor current = keys;
  // What the ranks before have found for the same keys. It follows them a step behind.
  Arriving earlier;
  for (int step = 0; step < size(); ++step) {
    const Arriving next = step + 1 < size() ? pass_on(current, step) : Arriving();
    const at::Tensor of_keys = at::zeros(current.sizes(), in_full_precision(current));
    for (const Tile& tile : (*tiling_)[source_at(step)]) {
      if (queries.numel() == 0) break;
      add_tile_gradients(for_kernels(queries, current), tile, scoring_,
                         {heads_first(total.result), heads_first(total.log_sum)},
                         heads_first(result_gradient), for_kernels(of_queries, of_keys));
    }
    if (earlier) of_keys.add_(earlier());
    earlier = pass_on(of_keys, step);
    if (next) current = next();
  }
  return {of_queries, earlier()};
}

}  // namespace shardwright
