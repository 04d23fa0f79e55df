#pragma once

#include "shardwright/core/planner/profile.h"
#include "shardwright/core/search/tensor_parallel.h"

namespace shardwright {

// A captured model, and what has been worked out about it that no hardware changes.
class PlannedModel {
 public:
  using SplitRef = std::shared_ptr<const TensorSplit>;
  using ModulesRef = std::shared_ptr<const StageModules>;

  // `annotations` are by tp degree.
  PlannedModel(Graph graph, ModuleCalls calls, std::map<int, Annotations> annotations,
               const Software& software);
  PlannedModel(const PlannedModel&) = delete;
  PlannedModel& operator=(const PlannedModel&) = delete;

  const Usage& usage() const { return usage_; }
  const Ties& ties();
  const Places& places();
  const Annotations& annotations_for(int tp) { return annotations_[tp]; }

  SplitRef traced(std::string name, TensorPlan plan, const Network& network) const;
  // Each has the annotations laid over it.
  SplitRef annotated(int tp, const Network& network);
  SplitRef megatron(int tp, const Network& network);
  SplitRef sequence_parallel(int tp, const Network& network);

  ModulesRef modules_named(const std::set<std::string>& paths, bool is_cut);
  ModulesRef modules_for(int stage_count, const std::vector<std::string>& cuts,
                         const Cluster& cluster);

 private:
  template <typename Maker>
  SplitRef known_split(const char* name, int tp, const Network& network, const Maker& make_plan);

  Usage usage_;
  std::map<int, Annotations> annotations_;
  // A model that is never split over tp needs none of these.
  std::optional<Ties> ties_;
  std::optional<ParameterSplitter> splitter_;
  std::optional<Places> places_;
  std::map<std::tuple<std::string, int, bool>, SplitRef> splits_;
  std::map<std::pair<std::set<std::string>, bool>, ModulesRef> modules_;
  std::map<std::pair<int, std::vector<std::string>>, ModulesRef> chosen_modules_;
  std::vector<double> node_seconds_;
};

}  // namespace shardwright
