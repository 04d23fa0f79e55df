#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/layout/dim_layout.h"
#include "shardwright/core/layout/mesh.h"

namespace shardwright {

// `kNorm` is the root of the sum of squares, each with its share's sign so that any value can be
// pending. It lets gradient clipping finish all its norms with one collective.
enum class ReduceOp : uint8_t { kSum, kAverage, kMax, kMin, kProduct, kAll, kAny, kNorm };

const char* to_string(ReduceOp reduce);
ReduceOp reduce_op_named(const std::string& name);

// Whether all shares but one must be neutral for a value to be pending. Otherwise they repeat it.
inline bool has_neutral_share(ReduceOp reduce) {
  return reduce == ReduceOp::kSum || reduce == ReduceOp::kNorm || reduce == ReduceOp::kProduct;
}

// The tensor's value is `reduce` over the shards along `parts`, which has not been computed yet.
struct Pending {
  ReduceOp reduce = ReduceOp::kSum;
  Parts parts;

  bool operator==(const Pending&) const = default;
};

// After all other splits, the first `dim_count` dimensions are flattened and dealt out along
// `part` in the ratios `units`. The shard is one-dimensional.
struct Ragged {
  AxisPart part;
  int dim_count = 1;
  std::vector<int64_t> units;

  bool operator==(const Ragged&) const = default;
};

class Layout;
using LayoutRef = std::shared_ptr<const Layout>;

// How one tensor of a known shape lies on a mesh. Mesh axes that it does not name hold replicas.
// Layouts are immutable and interned: two are equal exactly when their pointers are.
class Layout {
 public:
  // Pending reductions apply first to last.
  static LayoutRef make(std::vector<DimLayout> dims, const std::vector<Pending>& pending = {},
                        std::optional<Ragged> ragged = {});
  static LayoutRef replicated(std::span<const int64_t> shape);

  const Shape& shape() const { return shape_; }
  const std::vector<DimLayout>& dims() const { return dims_; }
  const std::vector<Pending>& pending() const { return pending_; }
  const std::optional<Ragged>& ragged() const { return ragged_; }

  // The parts along which ranks hold different elements.
  const Parts& split_parts() const { return split_parts_; }
  bool is_split() const { return !split_parts_.empty(); }
  bool is_replicated() const { return !is_split() && pending_.empty(); }

  // Those that are split or pending. Along the others, ranks hold replicas.
  Parts used_parts() const;

  LayoutRef with_pending(const std::vector<Pending>& pending) const;

  Shape local_shape(const Coordinate& coordinate) const;
  // No shard has more elements.
  int64_t largest_local_count() const;

  // Which elements of its block a rank keeps under the ragged split.
  Range ragged_range(const Coordinate& coordinate) const;
  // The shard's shape before the ragged split.
  Shape block_shape(const Coordinate& coordinate) const;

 private:
  Layout() = default;

  Shape shape_;
  std::vector<DimLayout> dims_;
  std::vector<Pending> pending_;
  std::optional<Ragged> ragged_;
  Parts split_parts_;
  // The ragged units before each position, and their total. They can pass 64 bits.
  std::vector<__int128_t> units_before_;
};

// Fails unless every part that the layout names exists on the mesh.
void check_fits(const Layout& layout, const Mesh& mesh);

// The same layout on a mesh where the axis that was `axis` is `axes[axis]`.
LayoutRef on_axes(const Layout& layout, const std::vector<int>& axes);

// "[3 x 192 over tp as [128, 64], 768], pending sum over dp"
std::string to_string(const Layout& layout, const Mesh& mesh);
std::string to_string(const Parts& parts, const Mesh& mesh);

}  // namespace shardwright
