#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/layout/layout.h"
#include "shardwright/core/rules/call.h"

namespace shardwright {

enum class Splitting : uint8_t {
  kAny,
  kContiguous,  // the kernel is told its shard's offset, so each rank holds one range
  kNonEmpty,    // every rank must hold something
  kNever,
};

// How an operand's pending reduction can pass through the operator.
enum class Linearity : uint8_t {
  kNone,
  kScaled,  // linear while the other operands stay fixed, as either side of a product
  kAdded,   // linear together with the other kAdded operands, as the terms of a sum
  kMoved,   // its elements are only rearranged, so any reduction passes
  kBias,    // added to the result, so exactly once if the result is pending
};

// The factors of one dimension, major first. A dimension that is broadcast has none.
using FactorList = std::vector<int>;
using FactorDims = std::vector<FactorList>;

// What a rule says about one call: each dimension as a product of factors, as in mk,kn->mn. Ranks
// may split any factor that allows it. A result that lacks a split factor is pending over it.
struct Signature {
  struct FactorInfo {
    int64_t extent = 1;
    Splitting splitting = Splitting::kAny;
  };
  struct Operand {
    FactorDims dims;
    Linearity linearity = Linearity::kNone;
    // False where only the shape matters, as for zeros_like and the target of fill_.
    bool is_read = true;
    // Whether some values are an error, as an index out of range is. One rank alone may see them.
    bool may_be_refused = false;
    // Whether what is pending is cheaper to reduce first, as when the result only repeats it. A
    // gradient stays pending all the same, since it will join others.
    bool is_reduced_first = false;
  };
  struct Result {
    FactorDims dims;
    ReduceOp reduce = ReduceOp::kSum;
    // Whether it copies the memory order of an operand of its shape, instead of being contiguous.
    bool keeps_order = false;
    // Factors that it lacks, yet is not reduced over: each rank along them computes all of it.
    FactorList unaffected_by;
    // Its strides in one process, if PyTorch has been asked.
    Shape strides;
  };
  // `multiplier` times the extent of `factors` on this rank.
  struct LocalSize {
    FactorList factors;
    int64_t multiplier = 1;
  };
  // An argument that states sizes, and so is different for a shard.
  struct LocalArgument {
    std::string_view name;
    std::vector<LocalSize> sizes;
  };

  // A dimension that the call cuts into pieces, or joins from them. Whatever its factors say, it
  // can stay split where the ranks share each piece.
  struct Pieces {
    int dim = 0;
    bool are_joined = false;
    // Where each result lies in the operand, or each operand in the result.
    std::vector<Range> ranges;
  };

  std::vector<FactorInfo> factors;
  std::vector<Operand> operands;
  std::vector<Result> results;
  std::vector<LocalArgument> local_arguments;
  std::optional<Pieces> pieces;
  // A factor over which the kernel reduces with a collective of its own, leaving nothing pending.
  int finished_factor = -1;
  // An operand that keeps its splits, whatever it costs to move the others.
  int leader = -1;

  int add_factor(int64_t extent, Splitting splitting = Splitting::kAny);
  // One new factor for each dimension.
  FactorDims add_dims(const Shape& shape, Splitting splitting = Splitting::kAny);
  void keep_whole(const FactorList& dim);
  void forbid_empty_shards();
  // The dimensions of an operand of `shape` that is broadcast against `full`.
  FactorDims broadcast(const Shape& shape, const FactorDims& full) const;
  void pass_local_shape(std::string_view argument, const FactorDims& dims);

  Shape extents_of(const FactorList& dim) const;
  Shape shape_of(const FactorDims& dims) const;
};

// As in "mk,kn->mn". Whole factors are capitals, and (ab) is a dimension of two factors.
std::string to_string(const Signature& signature);

}  // namespace shardwright
