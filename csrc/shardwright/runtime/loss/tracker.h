#pragma once

#include <unordered_map>
#include <unordered_set>

#include "shardwright/runtime/loss/tape.h"
#include "shardwright/runtime/loss/tracked_tensor.h"

namespace shardwright {

// Runs a loss that was written for the whole batch, on one micro-batch.
//
// The loss gets tensors with the whole batch's shapes, so `len(x)` and slices mean what they do in
// one process. The rule table says what each operator does to the rows. One that treats them apart
// runs on this micro-batch's. One that sums them gives this micro-batch's term, which linear
// operators pass on. Any other goes onto a tape. A loss that ends as a sum thus takes one pass, and
// one that ends on the tape takes two.
//
// What the tracker cannot follow, such as a read of a value, it refuses with a reason.
class LossTracker {
 public:
  // Made before the model runs, so that the model's activations can be told from other tensors.
  // `counts` has the rows of all micro-batches. A value of the batch alone is also computed whole
  // while it has at most `whole_limit` elements.
  LossTracker(const Shape& counts, int own, int64_t whole_limit);

  // Has this thread's operators go through a tracker, or with null through none.
  class Scope {
   public:
    explicit Scope(LossTracker* tracker);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    LossTracker* previous_;
    c10::impl::ForceDispatchKeyGuard keys_;
  };

  // Says that the model has run. Its activations, and `hidden`, hold only this micro-batch, so the
  // loss may not read them untracked. It may read `shared`, and with `allows_numbers` any that is
  // one number. Those are averaged over the micro-batches.
  void end_body(const Tensors& hidden, const Tensors& shared, bool allows_numbers);

  // Tracks this micro-batch's rows, which are the major factor of `dim`. `whole` may be undefined.
  at::Tensor track(const at::Tensor& local, int64_t dim, const at::Tensor& whole,
                   bool is_read_only);
  // Returns this micro-batch's rows of a tensor that has one entry for each row of the batch.
  at::Tensor own_rows(const at::Tensor& tensor);
  // Returns what this micro-batch has in a tensor's place, or for a plain one nothing.
  at::Tensor local_of(const at::Tensor& tensor) const;

  struct Result {
    // This micro-batch's term of the loss, and of what the sum of those is to be divided by.
    at::Tensor term;
    at::Tensor divisor;
    bool divides_by_labels = false;
    // Instead of those, if the loss joins rows.
    std::shared_ptr<LossTape> tape;
  };
  // With `needs_tape` even a sum goes onto the tape.
  Result finish(const at::Tensor& loss, bool needs_tape);
  // Whether the loss has stored any tensor that stands for the whole batch. It must have ended.
  bool has_escapes();
  // Stands for the constants that the loss has used. All micro-batches must have the same.
  uint64_t constants_digest() const { return constants_digest_; }

  [[noreturn]] void refuse(const std::string& reason);
  const std::optional<std::string>& refusal() const { return refusal_; }
  bool has_met_collective() const { return has_met_collective_; }
  // Whether the refusal is of an activation, which only a pass over the whole batch can give.
  bool needs_whole_pass() const { return needs_whole_pass_; }

  static void dispatch(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack);

 private:
  using Kind = Tracked::Kind;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  using Results = std::optional<Tensors>;
  struct Overwritten {
    at::Tensor plain;
    at::Tensor tracked;
  };

  // tracker.cpp: what each call goes through.
  torch::jit::Stack run(const OperatorCall& given, c10::DispatchKeySet keys);
  torch::jit::Stack run_plain(const OperatorCall& call);
  at::Tensor checked(const at::Tensor& operand);
  void expect_writable(const at::Tensor& plain);
  Tensors compute(const OperatorCall& call);
  void write(const OperatorCall& call);
  // Runs it on the whole values, if all operands have one.
  std::optional<torch::jit::Stack> run_on_whole(const OperatorCall& call);
  at::Tensor wrap(Tracked state, at::IntArrayRef sizes, at::IntArrayRef strides = {}) const;
  // Runs it on local tensors. A target that is to be replaced is copied first.
  Tensors run_local(const OperatorCall& call, Tensors locals) const;

  // row_operators.cpp: operators that treat rows apart, or sum them.
  Results by_rule(const OperatorCall& call);
  Tensors rows_by_rule(const OperatorCall& call, const Signature& signature, int factor,
                       const RowOwners& owners, const Tensors& locals);
  Results rewritten(const OperatorCall& call);
  at::Tensor class_loss(const OperatorCall& call);
  at::Tensor sum_of(at::Tensor term, at::IntArrayRef sizes) const;

  // row_selection.cpp: operators that choose among the rows.
  Results select_rows(const OperatorCall& call);
  at::Tensor slice_rows(const at::Tensor& tensor, int64_t begin, int64_t end, int64_t step);
  Results concatenate_rows(const OperatorCall& call);
  Results index_rows(const OperatorCall& call);
  Results mask_rows(const at::Tensor& tensor, const at::Tensor& mask);
  Results add_at_indices(const OperatorCall& call);
  // Returns this micro-batch's entries along `dim`, if it has them.
  std::optional<at::Tensor> entries_of(const at::Tensor& tensor, int64_t dim,
                                       const RowOwners& owners) const;

  // sum_operators.cpp: linear operators on sums, and the tape.
  Results pass_sums(const OperatorCall& call);
  Tensors run_on_terms(const OperatorCall& call, const Tensors& locals, const Tracked& first) const;
  Results defer_division(const OperatorCall& call);
  // Returns this micro-batch's term of a value that all have, in a sum with this divisor.
  at::Tensor term_of(const at::Tensor& constant, const at::Tensor& divisor = {}) const;
  Tensors join(const OperatorCall& call);
  int tape_value(const at::Tensor& tensor, const std::string& reader);

  RowOwners rows_;
  int own_;
  int64_t whole_limit_;
  double share_;
  std::shared_ptr<TrackedUse> use_ = std::make_shared<TrackedUse>();
  std::shared_ptr<LossTape> tape_ = std::make_shared<LossTape>();
  std::optional<std::string> refusal_;
  bool needs_whole_pass_ = false;
  bool has_met_collective_ = false;
  uint64_t constants_digest_ = 0;

  // The numbers of the autograd nodes that the model has made.
  uint64_t body_begin_;
  uint64_t body_end_ = 0;
  Tensors hidden_;
  Tensors shared_;
  bool allows_numbers_ = false;

  // These go by a tensor's memory.
  std::unordered_map<const void*, std::weak_ptr<Tracked::Memory>> tracked_memory_;
  std::unordered_set<const void*> made_here_;
  std::unordered_map<const void*, Overwritten> overwritten_;
  std::vector<WeakTensor> once_overwritten_;

  // Whether the running write gives its target a new value, and leaves the old memory alone.
  bool replaces_target_ = false;
  at::Tensor label_count_;
};

// Whether two tensors, plain or distributed, share their memory on this rank.
bool share_memory(const at::Tensor& first, const at::Tensor& second);

}  // namespace shardwright
