// Operators that take pieces out of one dimension, or put pieces together along it.
//
// Where the pieces are equal, the dimension is (piece, index within the piece) and the second
// factor may be split. That is how a fused QKV or gate-and-up product comes apart for free.
// Unequal pieces come apart for free if each is a segment of the layout; see pieces.h.

#include <algorithm>
#include <numeric>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

// One dimension of a large tensor against the same dimension of a piece of it.
struct Cut {
  Signature signature;
  FactorDims large;
  FactorDims piece;
  int dim = 0;
  // Factors of which the piece takes nothing, so that they may stay split.
  FactorList unread;
  // Where the pieces lie along `dim`, if each is one range of it.
  std::vector<Range> ranges;
};

Cut cut_along(const Shape& large, int64_t dim) {
  Cut cut;
  cut.large = cut.piece = cut.signature.add_dims(large);
  cut.dim = wrap_dim(dim, static_cast<int>(large.size()));
  return cut;
}

void into_equal_pieces(Cut& cut, int64_t count, int64_t size) {
  const int piece = cut.signature.add_factor(count, Splitting::kNever);
  const int within = cut.signature.add_factor(size);
  cut.large[cut.dim] = {piece, within};
  cut.piece[cut.dim] = {within};
}

void into_any_piece(Cut& cut, int64_t size) {
  cut.signature.keep_whole(cut.large[cut.dim]);
  cut.piece[cut.dim] = {cut.signature.add_factor(size, Splitting::kNever)};
}

Signature taking(Cut cut) {
  cut.signature.operands = {{cut.large, Linearity::kMoved}};
  cut.signature.results = {{cut.piece}};
  cut.signature.results[0].unaffected_by = cut.unread;
  if (!cut.ranges.empty()) cut.signature.pieces = {cut.dim, false, cut.ranges};
  return std::move(cut.signature);
}

// The gradient of taking a piece: the piece, with zeros around it.
Signature embedding_in_zeros(Cut cut) {
  cut.signature.operands = {{cut.piece, Linearity::kScaled}};
  cut.signature.results = {{cut.large}};
  cut.signature.pass_local_shape("input_sizes", cut.large);
  return std::move(cut.signature);
}

Cut slice(const Call& call, const Shape& large) {
  Cut cut = cut_along(large, required(call.integer("dim")));
  const int64_t extent = large[cut.dim];
  const auto clamped = [&](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + extent : index, 0, extent);
  };
  const int64_t begin = clamped(call.integer("start").value_or(0));
  const int64_t length =
      std::max<int64_t>(clamped(call.integer("end").value_or(extent)) - begin, 0);
  const int64_t step = required(call.integer("step"));
  covered_if(step > 0);
  if (length == 0) {
    cut.unread = cut.large[cut.dim];
    cut.piece[cut.dim] = {cut.signature.add_factor(0, Splitting::kNever)};
    cut.signature.local_arguments = {{"start", {{{}, 0}}}, {"end", {{{}, 0}}}};
    return cut;
  }
  if (step == 1) cut.ranges = {{begin, begin + length}};
  if (step != 1 || extent % length != 0 || begin % length != 0) {
    into_any_piece(cut, (length - 1) / step + 1);
    return cut;
  }
  into_equal_pieces(cut, extent / length, length);
  cut.signature.local_arguments = {{"start", {{cut.piece[cut.dim], begin / length}}},
                                   {"end", {{cut.piece[cut.dim], begin / length + 1}}}};
  return cut;
}

Cut select(const Call& call, const Shape& large) {
  Cut cut = cut_along(large, required(call.integer("dim")));
  cut.signature.keep_whole(cut.large[cut.dim]);
  cut.piece.erase(cut.piece.begin() + cut.dim);
  return cut;
}

Signature unbind(const Call& call) {
  const Cut cut = select(call, call.shape(0));
  Signature signature = taking(cut);
  signature.results.assign(call.shape(0)[cut.dim], {cut.piece});
  return signature;
}

// The dimensions of each piece of the given sizes.
std::vector<FactorDims> into_pieces(Cut& cut, const Shape& sizes) {
  for (int64_t end = 0; const int64_t size : sizes) {
    cut.ranges.push_back({end, end + size});
    end += size;
  }
  if (!sizes.empty() && std::ranges::count(sizes, sizes[0]) == std::ssize(sizes)) {
    into_equal_pieces(cut, std::ssize(sizes), sizes[0]);
    return {sizes.size(), cut.piece};
  }
  std::vector<FactorDims> pieces;
  for (const int64_t size : sizes) {
    into_any_piece(cut, size);
    pieces.push_back(cut.piece);
  }
  return pieces;
}

Signature split(const Call& call) {
  Cut cut = cut_along(call.shape(0), required(call.integer("dim")));
  const int64_t extent = call.shape(0)[cut.dim];
  Shape sizes = call.integers("split_sizes").value_or(Shape{});
  if (const auto size = call.integer("split_size")) {
    covered_if(*size > 0 && extent > 0);
    for (int64_t rest = extent; rest > 0; rest -= *size) sizes.push_back(std::min(rest, *size));
  }
  covered_if(std::reduce(sizes.begin(), sizes.end()) == extent);
  const std::vector<FactorDims> pieces = into_pieces(cut, sizes);
  Signature signature = taking(cut);
  signature.operands[0].is_reduced_first = true;
  signature.results.clear();
  for (const FactorDims& piece : pieces) signature.results.push_back({piece});
  return signature;
}

Linearity linearity_of_joined(const Call& call) {
  const auto same_kind = [&](const OperandType& type) {
    return type.kind == call.operands[0].kind;
  };
  return std::ranges::all_of(call.operands, same_kind) ? Linearity::kMoved : Linearity::kNone;
}

Signature concatenation(const Call& call) {
  // PyTorch skips operands of shape (0,), and Hugging Face's caches start as one.
  const auto is_skipped = [&](int operand) { return call.shape(operand) == Shape{0}; };
  std::vector<int> joined;
  for (int operand = 0; operand < call.operand_count(); ++operand) {
    covered_if(!call.operands[operand].written);
    if (!is_skipped(operand)) joined.push_back(operand);
  }
  covered_if(!joined.empty());
  Shape large = call.shape(joined[0]);
  const int dim = wrap_dim(required(call.integer("dim")), call.dim_count(joined[0]));
  Shape sizes;
  large[dim] = 0;
  for (const int operand : joined) {
    covered_if(call.shape(operand).size() == large.size());
    large[dim] += sizes.emplace_back(call.shape(operand)[dim]);
  }
  Cut cut = cut_along(large, dim);
  const std::vector<FactorDims> pieces = into_pieces(cut, sizes);
  const Linearity linearity = linearity_of_joined(call);
  auto piece = pieces.begin();
  Signature::Pieces& all = cut.signature.pieces.emplace(Signature::Pieces{dim, true, {}});
  for (int operand = 0; operand < call.operand_count(); ++operand) {
    all.ranges.push_back(is_skipped(operand) ? Range{} : cut.ranges[piece - pieces.begin()]);
    cut.signature.operands.push_back(
        is_skipped(operand) ? Signature::Operand{cut.signature.add_dims({0}, Splitting::kNever)}
                            : Signature::Operand{*piece++, linearity});
  }
  cut.signature.results = {{cut.large}};
  return std::move(cut.signature);
}

Signature stack(const Call& call) {
  covered_if(std::ranges::none_of(call.operands, &OperandType::written));
  Signature signature;
  FactorDims dims = signature.add_dims(call.shape(0));
  signature.operands.assign(call.operands.size(), {dims, linearity_of_joined(call)});
  const int dim = wrap_dim(required(call.integer("dim")), call.dim_count(0) + 1);
  dims.insert(dims.begin() + dim, {signature.add_factor(call.operand_count(), Splitting::kNever)});
  signature.results = {{dims}};
  return signature;
}

// A copy of a tensor, with a piece written over it.
Signature embedding_in(Cut cut) {
  cut.signature.operands = {{cut.large}, {cut.piece}};
  cut.signature.results = {{cut.large, ReduceOp::kSum, true}};
  return std::move(cut.signature);
}

Cut diagonal(const Call& call, const Shape& large) {
  Cut cut = cut_along(large, required(call.integer("dim1")));
  const int other = wrap_dim(required(call.integer("dim2")), static_cast<int>(large.size()));
  const int64_t offset = required(call.integer("offset"));
  covered_if(other != cut.dim);
  for (const int dim : {std::max(cut.dim, other), std::min(cut.dim, other)}) {
    cut.signature.keep_whole(cut.large[dim]);
    cut.piece.erase(cut.piece.begin() + dim);
  }
  const int64_t length = std::min(large[cut.dim] + std::min<int64_t>(offset, 0),
                                  large[other] - std::max<int64_t>(offset, 0));
  cut.piece.push_back({cut.signature.add_factor(std::max<int64_t>(length, 0), Splitting::kNever)});
  return cut;
}

Signature embed_diagonal(const Call& call) {
  Shape large = call.shape(0);
  covered_if(!large.empty());
  const int64_t side = large.back() + std::abs(required(call.integer("offset")));
  const auto [first, second] =
      std::minmax({wrap_dim(required(call.integer("dim1")), call.dim_count(0) + 1),
                   wrap_dim(required(call.integer("dim2")), call.dim_count(0) + 1)});
  covered_if(first != second);
  large.pop_back();
  large.insert(large.begin() + first, side);
  large.insert(large.begin() + second, side);
  Signature signature = embedding_in_zeros(diagonal(call, large));
  signature.local_arguments.clear();
  return signature;
}

// Sliding windows along one dimension, as a new last dimension.
Cut windows(const Call& call, const Shape& large) {
  Cut cut =
      cut_along(large, required(call.integer(call.integer("dimension") ? "dimension" : "dim")));
  const int64_t size = required(call.integer("size"));
  const int64_t step = required(call.integer("step"));
  covered_if(step > 0 && size <= large[cut.dim]);
  into_any_piece(cut, (large[cut.dim] - size) / step + 1);
  cut.piece.push_back({cut.signature.add_factor(size, Splitting::kNever)});
  return cut;
}

Signature constant_pad(const Call& call) {
  const Shape pad = required(call.integers("pad"));
  covered_if(pad.size() % 2 == 0 && pad.size() / 2 <= call.shape(0).size());
  Cut cut = cut_along(call.shape(0), 0);
  for (int pair = 0; pair < std::ssize(pad) / 2; ++pair) {
    const auto sides = std::span(pad).subspan(size_t{2} * pair, 2);
    cut.dim = call.dim_count(0) - 1 - pair;
    if (sides[0] != 0 || sides[1] != 0) {
      into_any_piece(cut, call.shape(0)[cut.dim] + sides[0] + sides[1]);
    }
  }
  Signature signature = taking(cut);
  signature.operands[0].linearity =
      call.number("value") == 0 && call.operands[0].kind == NumberKind::kFloating
          ? Linearity::kScaled
          : Linearity::kNone;
  return signature;
}

}  // namespace

void add_slicing_rules(RuleTable& rules) {
  rules.begin_family("Slicing and joining");
  const auto add_cut = [&](const std::string& name, const char* overload,
                           Cut (*cut)(const Call&, const Shape&), const char* summary) {
    rules.add({name + "." + overload},
              {[=](const Call& call) { return taking(cut(call, call.shape(0))); }, summary});
    rules.add({name + "_backward."},
              {[=](const Call& call) {
                 return embedding_in_zeros(cut(call, required(call.integers("input_sizes"))));
               },
               summary});
    if (cut == windows) return;
    rules.add({name + "_scatter."},
              {[=](const Call& call) { return embedding_in(cut(call, call.shape(0))); }, summary});
  };
  const char* const equal_pieces = "all but `dim`; that too within each piece";
  add_cut("slice", "Tensor", slice, equal_pieces);
  rules.add({"split.Tensor", "split_with_sizes"}, {split, equal_pieces});
  rules.add({"cat"}, {concatenation, equal_pieces});
  add_cut("select", "int", select, "all but `dim`");
  add_cut("unfold", "", windows, "all but `dim`");
  rules.add({"unbind.int"}, {unbind, "all but `dim`"});
  add_cut("diagonal", "", diagonal, "all but the diagonal's two");
  rules.add({"diag_embed."}, {embed_diagonal, "all but the diagonal's two"});
  rules.add({"stack"}, {stack, "any"});
  rules.add({"constant_pad_nd."}, {constant_pad, "all that is not padded", true});
}

}  // namespace shardwright
