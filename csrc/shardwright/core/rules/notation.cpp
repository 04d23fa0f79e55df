#include "shardwright/core/rules/notation.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr char kBatch = '.';
constexpr char kWhole = '*';
constexpr char kUnknown = '?';

// The operands of each tensor argument. A call that names no arguments has one for each operand.
std::vector<std::vector<int>> operands_by_argument(const Call& call) {
  std::vector<std::vector<int>> lists;
  for (const Argument& argument : call.arguments) {
    if (const auto* list = std::get_if<OperandList>(&argument.value)) {
      std::erase(lists.emplace_back(list->positions), -1);
    }
  }
  for (int operand = 0; call.arguments.empty() && operand < call.operand_count(); ++operand) {
    lists.push_back({operand});
  }
  return lists;
}

}  // namespace

std::vector<Notation::Term> Notation::parse_terms(std::string_view text, std::string_view whole) {
  std::vector<Term> terms(1);
  for (size_t at = 0; at < text.size(); ++at) {
    const char symbol = text[at];
    Term& term = terms.back();
    if (symbol == ',') {
      terms.emplace_back();
    } else if (symbol == kWhole || text.substr(at).starts_with("...")) {
      if (term.filler != 0) fail("a term of the rule '", whole, "' has '...' or '*' twice");
      term.filler = symbol;
      term.filler_at = term.letters.size();
      at += symbol == kBatch ? 2 : 0;
    } else if (symbol == kUnknown || std::isalpha(static_cast<unsigned char>(symbol)) != 0) {
      if (std::islower(symbol) != 0 && term.letters.find(symbol) != std::string::npos) {
        fail("a term of the rule '", whole, "' splits '", symbol, "' twice");
      }
      term.letters += symbol;
    } else if (symbol != ' ') {
      fail("the rule '", whole, "' has a '", symbol,
           "'; terms are made of letters, '?', '*' and '...'");
    }
  }
  return terms;
}

Notation::Notation(std::string_view text) {
  const size_t arrow = text.find("->");
  if (arrow == std::string_view::npos)
    fail("the rule '", text, "' needs an arrow, as in 'mk,kn->mn'");
  operands_ = parse_terms(text.substr(0, arrow), text);
  results_ = parse_terms(text.substr(arrow + 2), text);
  for (const Term& result : results_) {
    for (const char letter : result.letters) {
      if (letter != kUnknown && text.substr(0, arrow).find(letter) == std::string_view::npos) {
        fail("no operand of the rule '", text, "' has '", letter,
             "'; write '?' for a new dimension");
      }
    }
  }
}

bool Notation::needs_inference() const {
  return std::ranges::any_of(results_, [](const Term& term) {
    return term.filler == kWhole || term.letters.find(kUnknown) != std::string::npos;
  });
}

class Notation::Builder {
 public:
  Builder(const Shape& batch, Splitting splitting)
      : splitting_(splitting), batch_(signature.add_dims(batch, splitting)) {}

  // The extents that a term's "..." or "*" stands for.
  static Shape filled_by(const Term& term, const Shape& shape) {
    covered_if(term.filler != 0 ? shape.size() >= term.letters.size()
                                : shape.size() == term.letters.size());
    const auto filled =
        std::span(shape).subspan(term.filler_at, shape.size() - term.letters.size());
    return {filled.begin(), filled.end()};
  }

  // Without a shape, the term must say everything.
  FactorDims dims_of(const Term& term, const Shape* shape, bool broadcasts) {
    const Shape filled = shape != nullptr ? filled_by(term, *shape) : Shape{};
    FactorDims dims;
    for (size_t index = 0; index < term.letters.size(); ++index) {
      const size_t dim = index < term.filler_at ? index : index + filled.size();
      dims.push_back({factor_for(term.letters[index], shape != nullptr ? shape->at(dim) : 0)});
    }
    FactorDims middle = batch_;
    if (term.filler != kBatch) {
      middle = signature.add_dims(filled, Splitting::kNever);
    } else if (broadcasts) {
      middle = signature.broadcast(filled, batch_);
    }
    dims.insert(dims.begin() + static_cast<ptrdiff_t>(term.filler_at), middle.begin(),
                middle.end());
    return dims;
  }

  Signature::Result result_of(const Term& term, const std::optional<ResultType>& inferred) {
    if (!inferred) return {dims_of(term, nullptr, false)};
    Signature::Result result;
    if (inferred->shape == Shape{0}) {
      // What an operator returns for a result that was not asked for.
      result.dims = signature.add_dims(inferred->shape, Splitting::kNever);
      for (int factor = 0; factor < std::ssize(signature.factors); ++factor)
        result.unaffected_by.push_back(factor);
      return result;
    }
    result.dims = dims_of(term, &inferred->shape, false);
    result.strides = inferred->strides;
    covered_if(signature.shape_of(result.dims) == inferred->shape);
    return result;
  }

  Signature signature;

 private:
  int factor_for(char letter, int64_t extent) {
    if (letter == kUnknown) return signature.add_factor(extent, Splitting::kNever);
    const auto [entry, is_new] = factors_.try_emplace(letter);
    if (is_new) {
      entry->second =
          signature.add_factor(extent, std::islower(letter) != 0 ? splitting_ : Splitting::kNever);
    }
    return entry->second;
  }

  Splitting splitting_;
  FactorDims batch_;
  std::map<char, int> factors_;
};

Signature Notation::apply(const Call& call, Splitting splitting,
                          const InferredResults& results) const {
  const std::vector<std::vector<int>> lists = operands_by_argument(call);
  covered_if(lists.size() == operands_.size());
  covered_if(results ? results->size() == results_.size() : !needs_inference());
  std::vector<const Term*> terms(call.operands.size());
  Shape batch;
  for (size_t index = 0; index < lists.size(); ++index) {
    const Term& term = operands_[index];
    for (const int operand : lists[index]) {
      terms[operand] = &term;
      if (term.filler == kBatch)
        batch = broadcast_shapes(batch, Builder::filled_by(term, call.shape(operand)));
    }
  }
  Builder builder(batch, splitting);
  for (int operand = 0; operand < call.operand_count(); ++operand) {
    covered_if(terms[operand] != nullptr);
    builder.signature.operands.push_back(
        {builder.dims_of(*terms[operand], &call.shape(operand), true)});
  }
  for (size_t index = 0; index < results_.size(); ++index) {
    builder.signature.results.push_back(
        builder.result_of(results_[index], results ? (*results)[index] : std::nullopt));
  }
  return std::move(builder.signature);
}

}  // namespace shardwright
