#include <array>
#include <iomanip>

#include "shardwright/core/error.h"
#include "shardwright/core/reshard/plan.h"

namespace shardwright {

const char* to_string(StepKind kind) {
  constexpr std::array kNames{"slice",      "make_pending", "all_reduce", "reduce_scatter",
                              "all_gather", "all_to_all",   "permute",    "exchange"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_string(const Step& step) {
  std::string text = to_string(step.kind);
  if (step.reduces()) text += concatenate(" (", to_string(step.reduce), ")");
  if (step.communicates() && !step.changes_mesh()) {
    text += " over " + to_string(step.parts, *step.from_mesh);
  }
  const auto side = [&](const Layout& layout, const Mesh& mesh) {
    return to_string(layout, mesh) + (step.changes_mesh() ? " on the " + to_string(mesh) : "");
  };
  return text + ": " + side(*step.from, *step.from_mesh) + " -> " + side(*step.to, *step.to_mesh);
}

std::string to_string(const ReshardPlan& plan, int element_size) {
  constexpr double kMicroseconds = 1e6;
  std::string text;
  for (const Step& step : plan) {
    text += (text.empty() ? "" : "\n") + to_string(step);
    if (!step.communicates()) continue;
    text += concatenate(" (about ", std::fixed, std::setprecision(0),
                        step.cost.seconds(element_size) * kMicroseconds, " us)");
  }
  return text.empty() ? "nothing to do" : text;
}

}  // namespace shardwright
