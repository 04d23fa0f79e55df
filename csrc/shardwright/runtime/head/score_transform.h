#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace shardwright {

// What a model does to each of its logits between its head and its loss: it casts them, scales them
// or caps them.
struct ScoreTransform {
  struct Step {
    // `kWiden` is a cast from 16 bits to fp32.
    enum class Kind : uint8_t { kCast, kWiden, kMultiply, kDivide, kTanh };

    at::Tensor apply(const at::Tensor& scores) const;
    bool operator==(const Step&) const = default;

    Kind kind = Kind::kCast;
    // The type of its result.
    at::ScalarType type = at::kFloat;
    double number = 0;
  };

  // A last cast to fp32 is left to whatever computes with the result, which spares a pass.
  at::Tensor apply(at::Tensor logits) const;
  at::ScalarType type_to_compute_in(at::ScalarType of_logits) const;
  // Whether `apply` does nothing.
  bool only_widens() const { return applied().empty(); }
  // Returns the logits' gradient. `of_scores` gives that of the transformed ones, from those.
  at::Tensor gradient(const at::Tensor& logits,
                      const std::function<at::Tensor(const at::Tensor&)>& of_scores) const;
  // Differs between any two that are not equal. Its numbers come after a bar.
  std::string key() const;
  bool operator==(const ScoreTransform&) const = default;

  std::span<const Step> applied() const;

  std::vector<Step> steps;
};

}  // namespace shardwright
