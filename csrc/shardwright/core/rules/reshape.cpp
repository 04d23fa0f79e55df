// Views that keep every element: reshapes, permutations and broadcasts.

#include <algorithm>
#include <numeric>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

Signature rearrangement(Signature signature, FactorDims from, FactorDims to) {
  signature.operands = {{std::move(from), Linearity::kMoved}};
  signature.results = {{std::move(to)}};
  return signature;
}

Shape resolve_wildcard(Shape size, int64_t count) {
  const auto wildcard = std::ranges::find(size, -1);
  if (wildcard != size.end()) {
    const int64_t rest = -element_count(size);
    covered_if(rest > 0);
    *wildcard = count / rest;
  }
  covered_if(element_count(size) == count &&
             std::ranges::all_of(size, [](int64_t extent) { return extent > 0; }));
  return size;
}

// Walks through a shape's dimensions as factors are taken off their major ends.
struct FactorCursor {
  explicit FactorCursor(Shape shape) : rest(std::move(shape)), dims(rest.size()) {}

  bool done() const { return dim == rest.size(); }
  int64_t remaining() const { return done() ? 0 : rest[dim]; }
  void take(int factor, int64_t extent) {
    dims[dim].push_back(factor);
    rest[dim] /= extent;
    if (rest[dim] == 1) ++dim;
  }

  Shape rest;
  FactorDims dims;
  size_t dim = 0;
};

// (5, 3) against (3, 5): no factor is common until both sides have covered 15 elements.
void skip_misaligned(Signature& signature, FactorCursor& from, FactorCursor& to) {
  int64_t from_count = 1;
  int64_t to_count = 1;
  while (from_count == 1 || from_count != to_count) {
    const bool from_is_behind = from_count <= to_count;
    FactorCursor& side = from_is_behind ? from : to;
    const int64_t extent = side.remaining();
    (from_is_behind ? from_count : to_count) *= extent;
    side.take(signature.add_factor(extent, Splitting::kNever), extent);
  }
}

// (6, 4) to (2, 12) is (ab)c->a(bc).
Signature reshape(const Call& call) {
  Signature signature;
  FactorCursor from(call.shape(0));
  FactorCursor to(resolve_wildcard(required(call.integers("size")), element_count(call.shape(0))));
  while (!from.done() || !to.done()) {
    if (from.remaining() != to.remaining() && (from.remaining() == 1 || to.remaining() == 1)) {
      ++(from.remaining() == 1 ? from : to).dim;
      continue;
    }
    const int64_t common = std::gcd(from.remaining(), to.remaining());
    if (common == 1 && from.remaining() > 1) {
      skip_misaligned(signature, from, to);
      continue;
    }
    const int factor = signature.add_factor(common);
    from.take(factor, common);
    to.take(factor, common);
  }
  return rearrangement(std::move(signature), std::move(from.dims), std::move(to.dims));
}

Signature permuted(const Call& call, const Shape& order) {
  Signature signature;
  FactorDims from = signature.add_dims(call.shape(0));
  FactorDims to;
  for (const int64_t dim : order) to.push_back(from[wrap_dim(dim, call.dim_count(0))]);
  covered_if(std::ranges::is_permutation(from, to));
  return rearrangement(std::move(signature), std::move(from), std::move(to));
}

Signature transpose(const Call& call) {
  Shape order(call.dim_count(0));
  std::iota(order.begin(), order.end(), 0);
  if (!order.empty()) {
    std::swap(order[wrap_dim(call.integer("dim0").value_or(0), call.dim_count(0))],
              order[wrap_dim(call.integer("dim1").value_or(-1), call.dim_count(0))]);
  }
  return permuted(call, order);
}

Signature unsqueeze(const Call& call) {
  Signature signature;
  const FactorDims from = signature.add_dims(call.shape(0));
  FactorDims to = from;
  to.emplace(to.begin() + wrap_dim(required(call.integer("dim")), call.dim_count(0) + 1));
  return rearrangement(std::move(signature), from, to);
}

Signature squeeze(const Call& call) {
  const std::optional<Shape> listed = call.integers("dim");
  std::vector<bool> dropped(call.dim_count(0), !listed);
  for (const int64_t dim : listed.value_or(Shape{})) {
    if (!dropped.empty()) dropped[wrap_dim(dim, call.dim_count(0))] = true;
  }
  Signature signature;
  FactorDims from = signature.add_dims(call.shape(0));
  FactorDims to;
  for (size_t dim = 0; dim < from.size(); ++dim) {
    if (dropped[dim] && call.shape(0)[dim] == 1) {
      from[dim].clear();
    } else {
      to.push_back(from[dim]);
    }
  }
  return rearrangement(std::move(signature), from, to);
}

Signature expand(const Call& call) {
  Shape size = required(call.integers("size"));
  const int64_t added = std::ssize(size) - call.dim_count(0);
  covered_if(added >= 0);
  for (int dim = 0; dim < call.dim_count(0); ++dim) {
    if (size[added + dim] == -1) size[added + dim] = call.shape(0)[dim];
  }
  Signature signature;
  const FactorDims to = signature.add_dims(size);
  const FactorDims from = signature.broadcast(call.shape(0), to);
  signature.pass_local_shape("size", to);
  signature = rearrangement(std::move(signature), from, to);
  const int64_t given = element_count(call.shape(0));
  signature.operands[0].is_reduced_first = element_count(size) > given;
  // A norm's gradient repeats along the features alone, and soon joins other pending ones. One that
  // repeats along the batch would instead be reduced whole, to meet the split samples.
  const bool spans_features = size.size() > 1 && element_count(size) == given * size.back();
  if (element_count(size) > given &&
      !(spans_features && call.dim_count(0) > 0 && call.shape(0).back() == 1))
    signature.operands[0].linearity = Linearity::kNone;
  return signature;
}

// A dimension that is repeated r times is (r, its own extent), and the second factor may be split.
Signature repeat(const Call& call) {
  const Shape repeats = required(call.integers("repeats"));
  covered_if(std::ssize(repeats) >= call.dim_count(0));
  Signature signature;
  const FactorDims from = signature.add_dims(call.shape(0));
  FactorDims to = signature.add_dims(repeats, Splitting::kNever);
  for (size_t dim = 0; dim < from.size(); ++dim)
    to[to.size() - from.size() + dim].push_back(from[dim][0]);
  return rearrangement(std::move(signature), from, to);
}

Signature between_complex_and_real(const Call& call) {
  Signature signature;
  FactorDims dims = signature.add_dims(call.shape(0));
  signature.operands = {{dims, Linearity::kScaled}};
  if (call.operands[0].kind == NumberKind::kComplex) {
    dims.push_back({signature.add_factor(2, Splitting::kNever)});
  } else {
    covered_if(!dims.empty());
    signature.keep_whole(dims.back());
    dims.pop_back();
  }
  signature.results = {{dims}};
  signature.forbid_empty_shards();
  return signature;
}

}  // namespace

void add_reshape_rules(RuleTable& rules) {
  rules.begin_family("Views");
  rules.add({"view.", "_unsafe_view.", "_reshape_alias"},
            {reshape, "any split that the new shape can express"});
  rules.add({"t", "transpose.int"}, {transpose, "any"});
  rules.add(
      {"permute"},
      {[](const Call& call) { return permuted(call, required(call.integers("dims"))); }, "any"});
  rules.add({"unsqueeze"}, {unsqueeze, "any"});
  rules.add({"squeeze"}, {squeeze, "any"});
  rules.add({"expand"}, {expand, "any"});
  rules.add({"repeat."}, {repeat, "any"});
  rules.add({"view_as_real", "view_as_complex"}, {between_complex_and_real, "all but the pair"});
}

}  // namespace shardwright
