#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/rules/signature.h"

namespace shardwright {

// A rule written like an einsum: "mk,kn->mn", "...HW,C->...??". There is a term for each tensor
// argument of the schema, and one for each result.
//
//   a to z   a dimension that may be split. A result that lacks it is pending over it.
//   A to Z   a dimension that must be whole. Equal letters have equal extents.
//   ?        a whole dimension of any extent
//   ...      any number of dimensions that may be split, broadcast between the terms
//   *        any number of whole dimensions
class Notation {
 public:
  // Fails on a syntax error.
  explicit Notation(std::string_view text);

  size_t operand_term_count() const { return operands_.size(); }
  size_t result_term_count() const { return results_.size(); }
  // Whether a result has an extent that only the operator knows.
  bool needs_inference() const;

  // `results` are the operator's own account of its results, if there is one.
  Signature apply(const Call& call, Splitting splitting, const InferredResults& results = {}) const;

 private:
  struct Term {
    std::string letters;
    // Where "..." or "*" stands among the letters.
    size_t filler_at = 0;
    char filler = 0;
  };
  class Builder;

  static std::vector<Term> parse_terms(std::string_view text, std::string_view whole);

  std::vector<Term> operands_;
  std::vector<Term> results_;
};

}  // namespace shardwright
