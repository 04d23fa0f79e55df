#include "shardwright/runtime/step/batch_digest.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/comm/side_stream.h"
#include "shardwright/runtime/tensor/digest.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {
namespace {

// Returns the ranks of `job` that should hold the same shard as this one. A tensor on a slice of a
// mesh counts as replicated along the other axes.
std::vector<int> holders_of_shard(const DistributedImpl& tensor, const DeviceMesh& job) {
  const DeviceMesh& mesh = tensor.mesh();
  if (!mesh.is_member() || mesh.communicator() != job.communicator()) return {};
  Parts used = tensor.distribution()->used_parts();
  for (AxisPart& part : used) part.axis = mesh.root_axes()[part.axis];
  const Mesh& root = mesh.root().grid();
  std::vector<int> ranks =
      root.ranks_along(root.parts_besides(as_set(used)), mesh.root().coordinate());
  std::erase_if(ranks, [&](int rank) { return !job.grid().index_of(rank); });
  return ranks;
}

}  // namespace

BatchDigest::BatchDigest(const DeviceMesh& job, std::string_view outline,
                         const std::vector<at::Tensor>& tensors)
    : job_(job), outline_(hash_bytes(0, outline)) {
  at::Tensor on_device;
  const auto add = [&](int64_t index, ElementDigest& digest, int64_t factor) {
    on_host_[index] += digest.on_host() * static_cast<uint64_t>(factor);
    const at::Tensor term = digest.on_device();
    if (!term.defined()) return;
    if (!on_device.defined()) on_device = at::zeros({2}, term.options());
    on_device.select(0, index).add_(term.to(on_device.device()), factor);
  };
  ElementDigest plain;
  for (const at::Tensor& tensor : tensors) {
    const DistributedImpl* impl = distributed_impl(tensor);
    outline_ = mix_hash(outline_, static_cast<uint64_t>(tensor.scalar_type()));
    outline_ = mix_hash(outline_, 2 * tensor.dim() + (impl != nullptr ? 1 : 0));
    for (const int64_t extent : tensor.sizes()) outline_ = mix_hash(outline_, extent);
    if (impl == nullptr) {
      plain.add(tensor);
    } else if (const std::vector holders = holders_of_shard(*impl, job); holders.size() > 1) {
      ElementDigest shard(mix_hash(outline_, holders[0]));
      shard.add(impl->local());
      add(1, shard, job.rank() == holders[0] ? std::ssize(holders) - 1 : -1);
    }
  }
  add(0, plain, 1);
  if (!on_device.defined()) return;
  from_device_ = at::empty({2}, at::dtype(at::kLong).pinned_memory(true));
  from_device_.copy_(on_device, /*non_blocking=*/true);
  arrival_.emplace(on_device.device().type()).record(current_stream(on_device.device()));
}

void BatchDigest::wait() const {
  if (arrival_ && !arrival_->query()) arrival_->synchronize();
}

void BatchDigest::add_to(Vote& vote, bool with_values) const {
  std::array values = on_host_;
  if (with_values && from_device_.defined()) {
    wait();
    for (size_t index = 0; index < values.size(); ++index)
      values[index] += static_cast<uint64_t>(from_device_.const_data_ptr<int64_t>()[index]);
  }
  vote.compared.emplace_back(static_cast<int64_t>(outline_));
  vote.compared.emplace_back(static_cast<int64_t>(values[0]));
  vote.sums.push_back(static_cast<int64_t>(values[1]));
}

bool BatchDigest::differs_in(const Outcome& outcome, bool with_values) {
  const size_t count = outcome.differs.size();
  return outcome.differs[count - 2] ||
         (with_values && (outcome.differs[count - 1] || outcome.sums.back() != 0));
}

bool BatchDigest::differs_between_ranks(std::string_view use) const {
  Vote vote;
  add_to(vote, true);
  return differs_in(agree(*job_.communicator(), job_.grid().ranks(), std::move(vote), use), true);
}

}  // namespace shardwright
