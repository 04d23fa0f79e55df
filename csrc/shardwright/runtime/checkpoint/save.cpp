#include "shardwright/runtime/checkpoint/save.h"

#include <ATen/core/grad_mode.h>

#include <random>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/checkpoint/shard_index.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/files.h"
#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {
namespace {

// Replicas share out a large tensor in pieces of this size, which also bounds the copies of a save.
constexpr int64_t kPieceBytes = 32U << 20U;

std::vector<TensorToSave> tensors_to_save(const SavedState& state, bool joins_ragged) {
  std::vector<TensorToSave> tensors;
  for (const auto& [name, tensor, may_differ] : state.tensors) {
    LayoutRef layout = layout_of(tensor);
    if (joins_ragged) layout = Layout::make(layout->dims());
    if (!layout->pending().empty()) layout = layout->with_pending({});
    const DistributedImpl* const impl = distributed_impl(tensor);
    tensors.push_back({name, stored_dtype_names().at(tensor.scalar_type()), layout,
                       impl != nullptr ? &impl->mesh().grid() : nullptr,
                       may_differ && impl == nullptr});
  }
  return tensors;
}

// Carries out pending reductions and gathers, so every rank of the tensor's mesh must call it.
at::Tensor flat_shard_to_save(const at::Tensor& tensor, const LayoutRef& layout) {
  const DistributedImpl* const impl = distributed_impl(tensor);
  return (impl != nullptr ? read_shard(tensor, impl->mesh(), layout, Reduced::kForget)
                          : tensor.detach())
      .contiguous()
      .view(-1);
}

// Plans a save, gives `take` each piece that this rank writes, and compares the replicas.
Manifest collect_pieces(const CheckpointRanks& ranks, const SavedState& state,
                        const SaveOptions& options,
                        const std::function<void(std::string key, const at::Tensor&)>& take) {
  const at::NoGradGuard no_grad;
  const PurposeScope purpose({"a checkpoint"});
  const std::vector<TensorToSave> tensors = tensors_to_save(state, options.joins_ragged);
  SavePlan plan = plan_save(ranks, state.state, state.about, tensors,
                            options.joins_ragged ? INT64_MAX : kPieceBytes);
  std::vector<uint32_t> checksums(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const TensorShare& share = plan.shares[index];
    const at::Tensor shard = flat_shard_to_save(state.tensors[index].tensor, tensors[index].layout);
    for (size_t piece = 0; piece < share.held.size(); ++piece) {
      const auto& [region, offset] = share.held[piece];
      const Shape shape = shape_of_region(region);
      const at::Tensor values = shard.narrow(0, offset, element_count(shape)).view(shape);
      if (share.replica_count > 1 && !ranks.is_simulated)
        checksums[index] = checksum_of(values, checksums[index]);
      if (share.writes[piece]) take(piece_key(tensors[index].name, region), values);
    }
  }
  check_shares(ranks, plan, checksums);
  return std::move(plan.manifest);
}

}  // namespace

CheckpointRanks checkpoint_ranks(std::shared_ptr<Communicator> job, std::string activity) {
  CheckpointRanks ranks{job->rank(), job->rank_count(), std::move(activity)};
  ranks.join_votes = [all = Mesh::of_shape({ranks.count}).ranks(), job = std::move(job)](
                         Vote vote, std::string_view use) {
    return agree(*job, all, std::move(vote), use);
  };
  return ranks;
}

void run_torch_work(const CheckpointRanks& ranks, std::string_view use,
                    const std::function<void()>& work) {
  ranks.run(use, [&] {
    try {
      work();
    } catch (const c10::Error& error) {
      fail(error.what_without_backtrace());
    }
  });
}

const std::string& SavedState::add_tensor(const std::string& path, const at::Tensor& tensor,
                                          bool may_differ) {
  if (const auto known = names.find(tensor.unsafeGetTensorImpl()); known != names.end())
    return known->second;
  if (tensor.is_meta() || tensor.layout() != at::kStrided ||
      !stored_dtype_names().contains(tensor.scalar_type())) {
    fail(path, " is a ", tensor.layout(), " torch.", c10::getDtypeNames(tensor.scalar_type()).first,
         " tensor on ", tensor.device(), ", which cannot be stored");
  }
  if (!paths.insert(path).second) fail("two tensors are called ", path);
  tensors.push_back({path, tensor, may_differ});
  return names[tensor.unsafeGetTensorImpl()] = path;
}

CheckpointSave::CheckpointSave(CheckpointRanks ranks, const SavedState& state,
                               const std::filesystem::path& folder, const SaveOptions& options)
    // The program may change its directory during a background save.
    : ranks_(std::move(ranks)), options_(options), folder_(absolute(folder / ".")) {
  while (folder_.filename() == ".") folder_ = folder_.parent_path();
  ranks_.expect_same_folder(folder);
  // A gathered tensor is not kept for the sake of a view of it.
  const bool copies = options.copies || options.joins_ragged;
  manifest_ = collect_pieces(ranks_, state, options, [&](std::string key, const at::Tensor& piece) {
    pieces_.emplace_back(std::move(key),
                         copies ? piece.to(at::kCPU, piece.scalar_type(), false, true) : piece);
  });
  for (const auto& [device_type, bytes] : state.random_state)
    pieces_.emplace_back(random_state_key(ranks_.rank, device_type), bytes);
  const std::string place = ranks_.from_first("where a checkpoint is staged", [&] {
    if (options.keep) split_series_name(folder_);
    const std::filesystem::path old = folder_ / kManifestName;
    if (exists(symlink_status(old)) && !is_checkpoint(folder_))
      fail(old.string(), " is not a checkpoint's, and would be overwritten");
    staging_ = std::make_unique<StagingFolder>(folder_);
    std::random_device entropy;
    return checksums_to_hex({entropy(), entropy()}) + staging_->path().string();
  });
  mark_ = place.substr(0, 16);
  staging_path_ = place.substr(mark_.size());
}

void CheckpointSave::finish() {
  try {
    const Outcome written =
        ranks_.agree("a checkpoint's written files", [&] { return write_own_file(); });
    ranks_.from_first("a checkpoint's commit", [&] {
      commit(written.gathered);
      return "";
    });
  } catch (...) {
    staging_.reset();
    throw;
  }
}

// The vote has the file's rank, size, header size and header checksum.
Vote CheckpointSave::write_own_file() {
  if (pieces_.empty()) return {};
  call_save_probe();
  try {
    const ShardFile file =
        write_shard_file(staging_path_ / shard_file_name(mark_, ranks_.rank), std::move(pieces_),
                         manifest_.block_bytes, !ranks_.is_simulated);
    const Shape fields{ranks_.rank, file.bytes, file.header_bytes, file.checksums[0]};
    return {.gathered = {Json::list_of(fields).dump()}};
  } catch (const c10::Error& error) {
    fail(error.what_without_backtrace());
  }
}

void CheckpointSave::commit(const std::vector<std::string>& written) {
  for (const std::string& entry : written) {
    const Shape fields = Json::parse(entry).counts();
    manifest_.files.push_back({shard_file_name(mark_, static_cast<int>(fields[0])),
                               fields[1],
                               fields[2],
                               {static_cast<uint32_t>(fields[3])}});
  }
  commit_checkpoint(folder_, staging_path_, manifest_);
  staging_.reset();
  if (options_.keep) keep_last_checkpoints(folder_, *options_.keep);
}

void expect_equal_replicas(const CheckpointRanks& ranks, const SavedState& state) {
  collect_pieces(ranks, state, {}, [](const std::string&, const at::Tensor&) {});
}

}  // namespace shardwright
