#include "shardwright/runtime/head/score_transform.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "shardwright/core/error.h"

namespace shardwright {

at::Tensor ScoreTransform::Step::apply(const at::Tensor& scores) const {
  if (kind == Kind::kCast || kind == Kind::kWiden) return scores.to(type);
  if (kind == Kind::kTanh) return scores.tanh();
  return kind == Kind::kMultiply ? scores.mul(number) : scores.div(number);
}

std::span<const ScoreTransform::Step> ScoreTransform::applied() const {
  const bool ends_wider = !steps.empty() && steps.back().kind == Step::Kind::kWiden;
  return std::span(steps).first(steps.size() - (ends_wider ? 1 : 0));
}

at::ScalarType ScoreTransform::type_to_compute_in(at::ScalarType of_logits) const {
  return at::toOpMathType(steps.empty() ? of_logits : steps.back().type);
}

at::Tensor ScoreTransform::apply(at::Tensor logits) const {
  for (const Step& step : applied()) logits = step.apply(logits);
  return logits;
}

at::Tensor ScoreTransform::gradient(
    const at::Tensor& logits, const std::function<at::Tensor(const at::Tensor&)>& of_scores) const {
  std::vector values{logits};
  for (const Step& step : applied()) values.push_back(step.apply(values.back()));
  at::Tensor result = of_scores(values.back()).to(values.back().scalar_type());
  for (size_t index = applied().size(); index-- > 0;) {
    const Step& step = steps[index];
    if (step.kind == Step::Kind::kCast || step.kind == Step::Kind::kWiden) {
      result = result.to(values[index].scalar_type());
    } else if (step.kind == Step::Kind::kTanh) {
      result = at::tanh_backward(result, values[index + 1]);
    } else {
      result = step.apply(result);
    }
  }
  return result;
}

std::string ScoreTransform::key() const {
  std::string kinds;
  std::string numbers;
  for (const Step& step : steps) {
    kinds += concatenate(" ", static_cast<int>(step.kind), step.type);
    numbers += concatenate(" ", std::hexfloat, step.number);
  }
  return kinds + "|" + numbers;
}

}  // namespace shardwright
