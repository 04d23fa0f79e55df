#include "shardwright/runtime/comm/group.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/record.h"

namespace shardwright {
namespace {

constexpr const char* kClosed =
    "this mesh belongs to a process group that has been destroyed; make a new mesh";

constexpr size_t kLatencyBoundBytes = 1U << 20U;

// Data that is only moved goes as bytes, which every backend takes.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

// torch renamed these three, and warns about the old names.
template <typename ProcessGroup>
auto start_all_gather(ProcessGroup& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { group.all_gather_single(output, input); }) {
    return group.all_gather_single(output, input);
  } else {
    return group._allgather_base(output, input);
  }
}

template <typename ProcessGroup>
auto start_reduce_scatter(ProcessGroup& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { group.reduce_scatter_single(output, input); }) {
    return group.reduce_scatter_single(output, input);
  } else {
    return group._reduce_scatter_base(output, input);
  }
}

template <typename ProcessGroup>
auto start_all_to_all(ProcessGroup& group, at::Tensor output, at::Tensor input,
                      std::vector<int64_t>& received, std::vector<int64_t>& sent) {
  if constexpr (requires { group.all_to_all_single(output, input, received, sent); }) {
    return group.all_to_all_single(output, input, received, sent);
  } else {
    return group.alltoall_base(output, input, received, sent);
  }
}

template <typename Work>
void finish(const Work& work, const char* kind, const std::vector<int>& ranks) {
  try {
    if (work) work->wait();
  } catch (const std::exception& error) {
    TORCH_CHECK_WITH(DistBackendError, false, kind, " among ranks ", bracketed(ranks),
                     " failed: one of them has stopped, or never made this call. ", error.what());
  }
}

// Scaled by the largest share, so that squares neither overflow nor vanish.
at::Tensor combine_norms(const at::Tensor& stack) {
  const at::Tensor largest = stack.abs().amax(0);
  const at::Tensor scale = at::where(largest.isfinite() & (largest > 0), largest, 1);
  const at::Tensor shares = stack / scale;
  const at::Tensor squares = (shares * shares.abs()).sum(0);
  return at::copysign(squares.abs().sqrt() * scale, squares);
}

at::Tensor combine(const at::Tensor& stack, ReduceOp reduce) {
  switch (reduce) {
    case ReduceOp::kMax:
      return stack.amax(0);
    case ReduceOp::kMin:
      return stack.amin(0);
    case ReduceOp::kProduct:
      return stack.prod(0, false, stack.scalar_type());
    case ReduceOp::kAll:
      return stack.all(0).to(stack.scalar_type());
    case ReduceOp::kAny:
      return stack.any(0).to(stack.scalar_type());
    case ReduceOp::kNorm:
      return combine_norms(stack);
    default:
      return stack.sum(0, false, stack.scalar_type());
  }
}

at::Tensor stack_for(const at::Tensor& tensor, int64_t count) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.insert(shape.begin(), count);
  return at::empty(shape, tensor.options());
}

}  // namespace

struct Group::Backend {
  c10::intrusive_ptr<c10d::ProcessGroup> process_group;
};

Group::Group(std::vector<int> ranks, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group)
    : ranks_(std::move(ranks)), backend_(std::make_unique<Backend>(process_group)) {}

Group::~Group() = default;

void Group::close() { backend_->process_group.reset(); }

c10d::ProcessGroup& Group::process_group() const {
  TORCH_CHECK(backend_->process_group, kClosed);
  return *backend_->process_group;
}

bool Group::sums_natively(at::ScalarType type) {
  return at::isComplexType(type) || type == at::kFloat || type == at::kDouble ||
         type == at::kHalf || type == at::kBFloat16 || type == at::kInt || type == at::kLong;
}

bool Group::begin(const char* kind, const at::Tensor& largest) const {
  if (size() == 1 || largest.is_meta()) return false;
  announce_collective(kind, ranks_, static_cast<int64_t>(largest.nbytes()));
  return true;
}

Wait Group::start_sum(const at::Tensor& tensor) const {
  if (tensor.numel() == 0 || !begin("all_reduce", tensor)) return [] {};
  std::vector<at::Tensor> tensors{as_real(tensor)};
  return [this, work = process_group().allreduce(tensors)] { finish(work, "all_reduce", ranks_); };
}

at::Tensor Group::all_reduce(const at::Tensor& tensor, ReduceOp reduce) const {
  if (size() == 1) return tensor;
  const bool adds = reduce == ReduceOp::kSum || reduce == ReduceOp::kAverage;
  at::Tensor result;
  if (adds && size() == 2 && tensor.nbytes() <= kLatencyBoundBytes && tensor.numel() > 0 &&
      !tensor.is_meta()) {
    // Two ranks send the same bytes either way, but a ring takes two rounds and a swap one.
    const at::Tensor both = stack_for(tensor, 2);
    begin("all_reduce", tensor);
    finish(start_all_gather(process_group(), as_bytes(both), as_bytes(tensor)), "all_reduce",
           ranks_);
    result = both[0] + both[1];
  } else if (adds && sums_natively(tensor.scalar_type())) {
    result = tensor.clone();
    start_sum(result)();
  } else {
    // Backends disagree on the other reductions, and Gloo's maximum drops NaN.
    result = combine(all_gather(tensor), reduce);
  }
  if (reduce != ReduceOp::kAverage) return result;
  return at::isIntegralType(result.scalar_type(), true) ? result.div_(size(), "trunc")
                                                        : result.div_(size());
}

at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  at::Tensor stack = stack_for(tensor, size());
  if (tensor.numel() == 0 || !begin("all_gather", stack)) return stack.copy_(tensor);
  finish(start_all_gather(process_group(), as_bytes(stack), as_bytes(tensor)), "all_gather",
         ranks_);
  return stack;
}

at::Tensor Group::reduce_scatter(const at::Tensor& stack) const {
  at::Tensor row = at::empty_like(stack[0]);
  if (stack.numel() == 0 || !begin("reduce_scatter", stack)) return row.copy_(stack[0]);
  finish(start_reduce_scatter(process_group(), as_real(row).view(-1), as_real(stack).view(-1)),
         "reduce_scatter", ranks_);
  return row;
}

at::Tensor Group::all_to_all(const at::Tensor& sent, std::vector<int64_t> send_counts,
                             std::vector<int64_t> receive_counts) const {
  at::Tensor received =
      at::empty({std::reduce(receive_counts.begin(), receive_counts.end())}, sent.options());
  if (!begin("all_to_all", sent.numel() > received.numel() ? sent : received)) {
    return size() == 1 ? sent : received;
  }
  for (auto* counts : {&send_counts, &receive_counts}) {
    for (int64_t& count : *counts) count *= sent.element_size();
  }
  finish(start_all_to_all(process_group(), as_bytes(received), as_bytes(sent), receive_counts,
                          send_counts),
         "all_to_all", ranks_);
  return received;
}

void Group::broadcast(const at::Tensor& tensor) const {
  if (tensor.numel() == 0 || !begin("broadcast", tensor)) return;
  std::vector<at::Tensor> tensors{as_bytes(tensor)};
  finish(process_group().broadcast(tensors), "broadcast", ranks_);
}

const Group& Communicator::group(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::unique_lock lock(mutex_);
  if (const auto known = groups_.find(ranks); known != groups_.end()) return *known->second;
  // The factory waits for other ranks, and may need Python's interpreter lock.
  lock.unlock();
  c10::intrusive_ptr<c10d::ProcessGroup> process_group;
  if (ranks.size() > 1) {
    TORCH_CHECK(factory_, kClosed);
    process_group = factory_(ranks);
  }
  lock.lock();
  return *groups_.emplace(ranks, std::make_unique<Group>(ranks, process_group)).first->second;
}

void Communicator::close() {
  const std::scoped_lock lock(mutex_);
  factory_ = nullptr;
  for (auto& [ranks, group] : groups_) group->close();
}

}  // namespace shardwright
