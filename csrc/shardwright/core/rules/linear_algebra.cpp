// Factorisations and solvers take whole matrices, and split over their batch.

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

// A right-hand side with fewer dimensions may be a batch of vectors, which shards could confuse.
Signature solve(const Call& call) {
  static const Rule rule = RuleTable::confirmed("...NN,...??->...??,...NN,...N,...");
  covered_if(call.operand_count() == 2 && call.dim_count(0) == call.dim_count(1));
  return rule.describe(call);
}

}  // namespace

void add_linear_algebra_rules(RuleTable& rules) {
  rules.begin_family("Linear algebra");
  // A singular or non-finite matrix is an error on the one rank that holds it.
  const auto add = [&](std::vector<std::string> names, const char* notation) {
    rules.add(std::move(names), RuleTable::confirmed(notation).may_refuse_values());
  };
  add({"linalg_cholesky_ex.", "linalg_inv_ex."}, "...NN->...NN,...");
  add({"cholesky.", "cholesky_inverse.", "linalg_matrix_exp."}, "...NN->...NN");
  add({"_linalg_det."}, "...NN->...,...NN,...N");
  add({"_linalg_slogdet."}, "...NN->...,...,...NN,...N");
  add({"linalg_lu_factor_ex."}, "...MN->...MN,...?,...");
  add({"linalg_lu."}, "...MN->...??,...??,...??");
  add({"lu_unpack."}, "...MN,...K->...??,...??,...??");
  add({"linalg_qr."}, "...MN->...??,...??");
  add({"_linalg_svd."}, "...MN->...??,...?,...??");
  add({"_linalg_eigh."}, "...NN->...N,...NN");
  add({"cholesky_solve."}, "...??,...??->...??");
  // It checks nothing, and gives infinities for a singular matrix.
  rules.add({"linalg_solve_triangular."}, "...??,...??->...??");
  add({"linalg_lu_solve."}, "...NN,...N,...??->...??");
  add({"linalg_householder_product."}, "...MN,...K->...MN");
  rules.add({"_linalg_solve_ex."}, Rule{solve, "the batch", true}.may_refuse_values());
  const auto reads_whole = [](const Call& call) {
    Signature signature;
    signature.operands = {{signature.add_dims(call.shape(0), Splitting::kNever)}};
    return signature;
  };
  rules.add({"_linalg_check_errors."},
            {reads_whole, "nothing: it reads one status for each matrix"});
}

}  // namespace shardwright
