#include "shardwright/runtime/checkpoint/shards.h"

#include <ATen/Functions.h>
#include <ATen/core/grad_mode.h>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/packing.h"

namespace shardwright {
namespace {

LayoutRef stored_layout(const at::Tensor& tensor, bool joins_ragged) {
  const LayoutRef layout = layout_of(tensor);
  return joins_ragged ? Layout::make(layout->dims()) : layout->with_pending({});
}

std::vector<HeldRegion> held_regions(const at::Tensor& tensor, int64_t most_bytes,
                                     bool joins_ragged) {
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl != nullptr && !impl->mesh().is_member()) return {};
  return regions_held(*stored_layout(tensor, joins_ragged),
                      impl != nullptr ? impl->mesh().coordinate() : Coordinate{},
                      most_bytes / tensor.element_size());
}

Footprint footprint_to_fill(const at::Tensor& target) {
  const DistributedImpl* impl = distributed_impl(target);
  if (impl == nullptr) return footprint_of(*layout_of(target), {});
  TORCH_CHECK_VALUE(impl->distribution()->pending().empty(), "cannot load into a pending tensor");
  return impl->mesh().is_member() ? footprint_of(*impl->distribution(), impl->mesh().coordinate())
                                  : Footprint{};
}

// Has `write` change the target's shard, as contiguous memory on the host.
template <typename Write>
void write_on_host(const at::Tensor& target, bool keeps_the_rest, const Write& write) {
  const at::NoGradGuard no_grad;
  const DistributedImpl* impl = distributed_impl(target);
  const at::Tensor local =
      impl != nullptr ? to_local(target, impl->mesh(), impl->distribution()) : target;
  const bool fits = local.is_cpu() && local.is_contiguous() && !local.is_conj() && !local.is_neg();
  const at::Tensor shard = fits ? local : at::empty(local.sizes(), local.scalar_type());
  if (!fits && keeps_the_rest) shard.copy_(local);
  write(shard);
  // Even onto itself, so that the write is counted.
  local.copy_(shard);
}

}  // namespace

std::vector<Region> regions_to_store(const at::Tensor& tensor, int64_t most_bytes,
                                     bool joins_ragged) {
  std::vector<Region> regions;
  for (HeldRegion& held : held_regions(tensor, most_bytes, joins_ragged))
    regions.push_back(std::move(held.region));
  return regions;
}

std::vector<at::Tensor> data_to_store(const at::Tensor& tensor, int64_t most_bytes,
                                      bool joins_ragged) {
  const at::NoGradGuard no_grad;
  const PurposeScope purpose({"a checkpoint"});
  const DistributedImpl* impl = distributed_impl(tensor);
  const at::Tensor shard =
      (impl != nullptr
           ? read_shard(tensor, impl->mesh(), stored_layout(tensor, joins_ragged), Reduced::kForget)
           : tensor.detach())
          .contiguous()
          .view(-1);
  std::vector<at::Tensor> data;
  for (const HeldRegion& held : held_regions(tensor, most_bytes, joins_ragged)) {
    const Shape shape = shape_of_region(held.region);
    data.push_back(shard.narrow(0, held.offset, element_count(shape)).view(shape));
  }
  return data;
}

bool needs_region(const at::Tensor& target, const Region& region) {
  return common_count(footprint_of_region(region), footprint_to_fill(target)) > 0;
}

void fill_from_region(const at::Tensor& target, const Region& region, const at::Tensor& data) {
  write_on_host(target, true, [&](const at::Tensor& shard) {
    copy_overlaps(shard, data.contiguous(),
                  intersect(footprint_of_region(region), footprint_to_fill(target)));
  });
}

void ShardReader::want(const at::Tensor& target, const std::vector<StoredRegion>& regions) {
  const Footprint own = footprint_to_fill(target);
  std::vector<Stretch> stretches;
  for (const StoredRegion& stored : regions) {
    Overlaps overlaps = intersect(footprint_of_region(stored.region), own);
    if (overlaps.empty()) continue;
    Range elements{INT64_MAX, 0};
    for (const Overlap& overlap : overlaps) {
      int64_t last = overlap.source.offset;
      for (size_t dim = 0; dim < overlap.size.size(); ++dim)
        last += (overlap.size[dim] - 1) * overlap.source.strides[dim];
      elements = {std::min(elements.begin, overlap.source.offset),
                  std::max(elements.end, last + 1)};
    }
    for (Overlap& overlap : overlaps) overlap.source.offset -= elements.begin;
    const Range bytes{stored.offset + elements.begin * target.element_size(),
                      stored.offset + elements.end * target.element_size()};
    want_bytes(stored.file, bytes);
    stretches.push_back({stored.file, bytes, std::move(overlaps)});
  }
  if (!stretches.empty()) targets_.emplace_back(target, std::move(stretches));
}

void ShardReader::want_bytes(size_t file, Range bytes) {
  const CheckedFile& checked = files_.at(file);
  std::vector<bool>& needs = needs_block_.try_emplace(file, checked.checksums.size()).first->second;
  for (int64_t block = bytes.begin / checked.block_bytes; block * checked.block_bytes < bytes.end;
       ++block)
    needs.at(block) = true;
}

int64_t ShardReader::verify() const {
  int64_t bytes = 0;
  for (const auto& [file, needs] : needs_block_) {
    FileReader reader(files_[file]);
    for (int64_t block = 0; block < std::ssize(needs); ++block)
      bytes += needs[block] ? reader.verify_block(block) : 0;
  }
  return bytes;
}

void ShardReader::read() const {
  // One for all, because fresh memory costs more than the reading.
  at::Tensor scratch = at::empty({0}, at::kByte);
  const auto scratch_for = [&](Range bytes, at::ScalarType type) {
    if (scratch.numel() < bytes.size()) scratch = at::empty({bytes.size()}, at::kByte);
    return scratch.narrow(0, 0, bytes.size()).view(type);
  };
  for (const auto& [target, stretches] : targets_) {
    write_on_host(target, false, [&](const at::Tensor& shard) {
      for (const auto& [file, bytes, overlaps] : stretches) {
        const std::optional<Range> place = stretch_of(overlaps, &Overlap::target);
        const bool goes_straight = place && stretch_of(overlaps, &Overlap::source);
        const at::Tensor buffer = goes_straight ? view_of_stretch(shard, *place)
                                                : scratch_for(bytes, shard.scalar_type());
        FileReader(files_[file])
            .read(bytes.begin, {static_cast<char*>(buffer.data_ptr()), buffer.nbytes()});
        if (!goes_straight) copy_overlaps(shard, buffer, overlaps);
      }
    });
  }
}

}  // namespace shardwright
