#include "shardwright/runtime/head/head_weights.h"

#include <ATen/Functions.h>

#include <mutex>

#include "shardwright/runtime/comm/step_context.h"

namespace shardwright {
namespace {

// The micro-batches of a step share one, and so one copy.
struct Loan {
  HeadWeights source;
  int64_t version = 0;
  std::weak_ptr<HeadWeights> borrower;
};

std::mutex loans_mutex;

std::vector<Loan>& open_loans() {
  static auto* const loans = new std::vector<Loan>();
  std::erase_if(*loans, [](const Loan& loan) { return loan.borrower.expired(); });
  return *loans;
}

bool is_same_weight(const at::Tensor& first, const at::Tensor& second) {
  if (!first.defined() || !second.defined()) return first.defined() == second.defined();
  return first.is_alias_of(second) && first.storage_offset() == second.storage_offset() &&
         first.sizes() == second.sizes() && first.strides() == second.strides();
}

}  // namespace

std::shared_ptr<const HeadWeights> HeadWeights::of(const at::Tensor& weight, const at::Tensor& bias,
                                                   bool are_copies) {
  auto own = std::make_shared<HeadWeights>(weight.variable_data(),
                                           bias.defined() ? bias.variable_data() : bias);
  if (are_copies) return own;
  const StepContext* step = StepContext::current();
  if (step == nullptr || step->mesh == nullptr || weight.is_inference()) {
    *own = {own->weight.clone(), bias.defined() ? own->bias.clone() : bias};
    return own;
  }
  const std::scoped_lock lock(loans_mutex);
  for (const Loan& loan : open_loans()) {
    auto known = loan.borrower.lock();
    if (known && is_same_weight(loan.source.weight, weight) &&
        is_same_weight(loan.source.bias, bias) && loan.version == weight._version()) {
      return known;
    }
  }
  open_loans().push_back({*own, weight._version(), own});
  return own;
}

void HeadWeights::stop_borrowing(const at::Tensor& buffer) {
  const std::scoped_lock lock(loans_mutex);
  for (const Loan& loan : open_loans()) {
    const auto own = loan.borrower.lock();
    const auto copy = [&](at::Tensor& held, const at::Tensor& source) {
      if (source.defined() && held.is_same(source) &&
          (!buffer.defined() || source.is_alias_of(buffer))) {
        held = source.clone();
      }
    };
    if (!own) continue;
    copy(own->weight, loan.source.weight);
    copy(own->bias, loan.source.bias);
  }
  if (!buffer.defined()) open_loans().clear();
}

}  // namespace shardwright
