#include "shardwright/core/layout/layout.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <unordered_map>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr std::array kReduceNames{"sum", "avg", "max", "min", "product", "all", "any", "norm"};

uint64_t hash_parts(uint64_t hash, const Parts& parts) {
  for (const AxisPart& part : parts) {
    hash = mix_hash(mix_hash(mix_hash(hash, part.axis), part.size), part.stride);
  }
  return hash;
}

uint64_t hash_of(const Layout& layout) {
  uint64_t hash = layout.ragged() ? 1 : 2;
  for (const DimLayout& dim : layout.dims()) {
    for (const Factor& factor : dim) {
      hash = hash_parts(mix_hash(hash, factor.extent), factor.parts);
      for (const int64_t bound : factor.bounds) hash = mix_hash(hash, bound);
    }
  }
  for (const Pending& pending : layout.pending()) {
    hash = hash_parts(mix_hash(hash, static_cast<uint64_t>(pending.reduce)), pending.parts);
  }
  return hash;
}

// A layout leaves the table when it dies, so that a run with ever-changing shapes does not grow.
class InternTable {
 public:
  LayoutRef intern(Layout&& layout) {
    const uint64_t hash = hash_of(layout);
    const std::scoped_lock lock(mutex_);
    for (auto [entry, end] = entries_.equal_range(hash); entry != end; ++entry) {
      const Layout& known = *entry->second.address;
      if (known.dims() != layout.dims() || known.pending() != layout.pending() ||
          known.ragged() != layout.ragged())
        continue;
      // It may be dying on another thread, which is waiting for the lock.
      if (LayoutRef alive = entry->second.reference.lock()) return alive;
    }
    LayoutRef fresh(new Layout(std::move(layout)),
                    [this, hash](const Layout* dead) { forget(hash, dead); });
    entries_.emplace(hash, Entry{fresh.get(), fresh});
    return fresh;
  }

 private:
  struct Entry {
    const Layout* address = nullptr;
    std::weak_ptr<const Layout> reference;
  };

  void forget(uint64_t hash, const Layout* dead) {
    const std::unique_ptr<const Layout> owner(dead);
    const std::scoped_lock lock(mutex_);
    const auto [first, end] = entries_.equal_range(hash);
    const auto entry = std::find_if(
        first, end, [&](const auto& candidate) { return candidate.second.address == dead; });
    if (entry != end) entries_.erase(entry);
  }

  std::mutex mutex_;
  std::unordered_multimap<uint64_t, Entry> entries_;
};

void claim(Parts& used, const Parts& parts) {
  for (const AxisPart& part : parts) {
    if (part.size < 1 || part.stride < 1)
      fail("a part of an axis needs a positive size and stride");
    if (!used.empty() && overlap(used, {part})) {
      fail("a layout cannot use mesh axis ", part.axis, " twice");
    }
    used.push_back(part);
  }
}

void check_ragged(const Ragged& ragged, size_t dim_count) {
  if (ragged.dim_count < 1 || std::cmp_greater(ragged.dim_count, dim_count)) {
    fail("a ragged split cannot flatten ", ragged.dim_count, " of ", dim_count, " dimensions");
  }
  if (std::ssize(ragged.units) != ragged.part.size || std::ranges::min(ragged.units) < 0 ||
      std::ranges::max(ragged.units) == 0) {
    fail("a ragged split over ", ragged.part.size,
         " ranks needs that many non-negative units, not all zero; got ", bracketed(ragged.units));
  }
}

std::string describe_dim(const DimLayout& dim, const Mesh& mesh) {
  std::string text;
  for (const Factor& factor : dim) {
    if (dim.size() > 1 && factor == whole_factor(1)) continue;
    text += concatenate(text.empty() ? "" : " x ", factor.extent);
    if (!factor.is_split()) continue;
    text += " over " + to_string(factor.parts, mesh);
    if (factor == chunked_factor(factor.extent, factor.parts)) continue;
    text += " as " + bracketed(sizes_of(factor));
  }
  return text;
}

}  // namespace

const char* to_string(ReduceOp reduce) { return kReduceNames.at(static_cast<size_t>(reduce)); }

ReduceOp reduce_op_named(const std::string& name) {
  if (name == "prod") return ReduceOp::kProduct;
  const auto* const found = std::ranges::find(kReduceNames, name);
  if (found == kReduceNames.end()) {
    fail("unknown reduction '", name, "'; choose from ", bracketed(kReduceNames));
  }
  return static_cast<ReduceOp>(found - kReduceNames.begin());
}

LayoutRef Layout::make(std::vector<DimLayout> dims, const std::vector<Pending>& pending,
                       std::optional<Ragged> ragged) {
  Layout layout;
  Parts used;
  layout.shape_.reserve(dims.size());
  for (DimLayout& dim : dims) {
    if (dim.size() != 1 || dim[0].extent == 0 || dim[0].segment_count() > 1) dim = canonical(dim);
    layout.shape_.push_back(extent_of(dim));
    for (const Factor& factor : dim) claim(used, factor.parts);
  }
  layout.dims_ = std::move(dims);
  if (ragged) {
    check_ragged(*ragged, layout.dims_.size());
    claim(used, {ragged->part});
    layout.units_before_ = {0};
    for (const int64_t units : ragged->units)
      layout.units_before_.push_back(layout.units_before_.back() + units);
    layout.ragged_ = std::move(ragged);
  }
  // A ragged split stays a split on an axis of one rank, because its shard is still flat.
  layout.split_parts_ = as_set(used);
  if (layout.ragged_ && layout.split_parts_.empty()) layout.split_parts_ = {layout.ragged_->part};
  for (const Pending& next : pending) {
    if (position_count(next.parts) == 1) continue;
    claim(used, next.parts);
    if (layout.pending_.empty() || layout.pending_.back().reduce != next.reduce) {
      layout.pending_.push_back({next.reduce, {}});
    }
    Parts& parts = layout.pending_.back().parts;
    parts.insert(parts.end(), next.parts.begin(), next.parts.end());
    parts = as_set(parts);
  }
  // Never destroyed: tensors may outlive static destructors.
  static auto* const table = new InternTable();
  return table->intern(std::move(layout));
}

LayoutRef Layout::replicated(std::span<const int64_t> shape) {
  std::vector<DimLayout> dims;
  dims.reserve(shape.size());
  for (const int64_t extent : shape) dims.push_back({whole_factor(extent)});
  return make(std::move(dims));
}

Parts Layout::used_parts() const {
  Parts parts = split_parts_;
  for (const Pending& entry : pending_)
    parts.insert(parts.end(), entry.parts.begin(), entry.parts.end());
  return parts;
}

LayoutRef Layout::with_pending(const std::vector<Pending>& pending) const {
  return make(dims_, pending, ragged_);
}

Shape Layout::block_shape(const Coordinate& coordinate) const {
  Shape shape;
  shape.reserve(dims_.size());
  for (const DimLayout& dim : dims_) shape.push_back(local_extent(dim, coordinate));
  return shape;
}

Range Layout::ragged_range(const Coordinate& coordinate) const {
  const Shape block = block_shape(coordinate);
  if (!ragged_) return {0, element_count(block)};
  const int64_t cell_size = element_count(std::span(block).subspan(ragged_->dim_count));
  // The product of cells and units can pass 64 bits.
  const __int128_t cells = element_count(std::span(block).first(ragged_->dim_count));
  const auto bound = [&](int position) {
    return static_cast<int64_t>(cells * units_before_[position] / units_before_.back()) * cell_size;
  };
  const int position = position_in({ragged_->part}, coordinate);
  return {bound(position), bound(position + 1)};
}

Shape Layout::local_shape(const Coordinate& coordinate) const {
  return ragged_ ? Shape{ragged_range(coordinate).size()} : block_shape(coordinate);
}

int64_t Layout::largest_local_count() const {
  Shape block;
  for (const DimLayout& dim : dims_) block.push_back(largest_local_extent(dim));
  if (!ragged_) return element_count(block);
  const __int128_t cells = element_count(std::span(block).first(ragged_->dim_count));
  const __int128_t total = units_before_.back();
  return static_cast<int64_t>((cells * std::ranges::max(ragged_->units) + total - 1) / total) *
         element_count(std::span(block).subspan(ragged_->dim_count));
}

LayoutRef on_axes(const Layout& layout, const std::vector<int>& axes) {
  const auto renumber = [&](std::span<AxisPart> parts) {
    for (AxisPart& part : parts) part.axis = axes[part.axis];
  };
  std::vector<DimLayout> dims = layout.dims();
  std::vector<Pending> pending = layout.pending();
  std::optional<Ragged> ragged = layout.ragged();
  for (DimLayout& dim : dims) {
    for (Factor& factor : dim) renumber(factor.parts);
  }
  for (Pending& entry : pending) renumber(entry.parts);
  if (ragged) renumber({&ragged->part, 1});
  return Layout::make(std::move(dims), pending, std::move(ragged));
}

void check_fits(const Layout& layout, const Mesh& mesh) {
  for (const AxisPart& part : layout.used_parts()) {
    if (part.axis < 0 || part.axis >= mesh.axis_count() ||
        mesh.shape()[part.axis] % (part.size * part.stride) != 0) {
      fail("the layout takes ", part.size, " ranks at stride ", part.stride, " of axis ", part.axis,
           ", which the ", to_string(mesh), " does not have");
    }
  }
}

std::string to_string(const Parts& parts, const Mesh& mesh) {
  std::string text;
  for (const AxisPart& part : parts) {
    if (!text.empty()) text += '*';
    text += mesh.names().empty() ? concatenate("axis ", part.axis) : mesh.names()[part.axis];
    if (part != mesh.whole_axis(part.axis)) {
      text += concatenate("(", part.size, " at stride ", part.stride, ")");
    }
  }
  return text;
}

std::string to_string(const Layout& layout, const Mesh& mesh) {
  std::vector<std::string> dims;
  for (const DimLayout& dim : layout.dims()) dims.push_back(describe_dim(dim, mesh));
  std::string text = bracketed(dims);
  if (const auto& ragged = layout.ragged()) {
    text += concatenate(", first ", ragged->dim_count, " ragged over ",
                        to_string({ragged->part}, mesh), " as ", bracketed(ragged->units));
  }
  for (const Pending& pending : layout.pending()) {
    text += concatenate(", pending ", to_string(pending.reduce), " over ",
                        to_string(pending.parts, mesh));
  }
  return text;
}

}  // namespace shardwright
