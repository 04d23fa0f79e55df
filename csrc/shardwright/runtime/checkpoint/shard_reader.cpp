#include "shardwright/runtime/checkpoint/shard_reader.h"

#include <ATen/Functions.h>
#include <ATen/core/grad_mode.h>

#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/files.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/packing.h"

namespace shardwright {
namespace {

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

void expect_fillable(const at::Tensor& target, const std::string& path, at::ScalarType dtype,
                     const Shape& shape, const std::string& manifest) {
  if (target.scalar_type() != dtype || target.sizes() != shape) {
    fail(path, " is torch.", c10::getDtypeNames(target.scalar_type()).first, " ", target.sizes(),
         " here, but torch.", c10::getDtypeNames(dtype).first, " ", bracketed(shape), " in ",
         manifest);
  }
  if (target.is_meta()) fail(path, " is on meta; call parallelize or to_empty before loading");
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

void ShardReader::want(const std::string& name, const at::Tensor& target) {
  const Footprint own = footprint_to_fill(target);
  if (own.count == 0) return;
  const DistributedImpl* impl = distributed_impl(target);
  std::vector<Stretch> stretches;
  for (const StoredPiece& stored :
       checkpoint_.pieces_for(checkpoint_.manifest().tensor(name), layout_of(target),
                              impl != nullptr ? impl->mesh().coordinate() : Coordinate{})) {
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
    stretches.push_back({stored.file, bytes, std::move(overlaps)});
  }
  targets_.emplace_back(target, std::move(stretches));
}

int64_t ShardReader::verify() const {
  std::map<size_t, std::vector<Range>> spans_by_file;
  for (const auto& [target, stretches] : targets_) {
    for (const Stretch& stretch : stretches) spans_by_file[stretch.file].push_back(stretch.bytes);
  }
  int64_t bytes = 0;
  for (auto& [file, spans] : spans_by_file)
    bytes += checkpoint_.verify_bytes(file, std::move(spans));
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
        FileReader(checkpoint_.folder(), checkpoint_.manifest().files[file])
            .read(bytes.begin, {static_cast<char*>(buffer.data_ptr()), buffer.nbytes()});
        if (!goes_straight) copy_overlaps(shard, buffer, overlaps);
      }
    });
  }
}

}  // namespace shardwright
