#include "shardwright/core/planner/search.h"

#include <algorithm>
#include <exception>
#include <span>

#include "shardwright/core/error.h"
#include "shardwright/core/schedule/patterns.h"

namespace shardwright {
namespace {

// For each schedule under each set of degrees.
constexpr size_t kKeptCandidates = 3;
constexpr size_t kMostSimulated = 400;
constexpr size_t kShownShapes = 8;
constexpr size_t kRefined = 3;

int64_t ceiling_of(int64_t amount, int64_t size) { return (amount + size - 1) / size; }

struct Scored {
  Score score;
  Candidate candidate;
};

const Degrees& key_of(const Candidate& candidate) { return candidate.arrangement.degrees; }

class JobSearch {
 public:
  JobSearch(PlannedModel& model, const JobRequest& request)
      : model_(model), request_(request), estimator_(model, request) {}

  Ranking run() && {
    std::set<int> widths;
    for (const Degrees& degrees : request_.degrees) widths.insert(degrees.tp);
    for (const int tp : widths) add_split(first_split(tp));
    // Splitting the tokens can halve a step. A search has gained far less beyond that.
    if (!request_.sequence_parallel) {
      for (const Scored& best : promising_by_width(3, widths.size()))
        add_split_if_new(model_.sequence_parallel(best.candidate.arrangement.degrees.tp,
                                                  request_.cluster.network));
    }
    for (const Scored& best : promising_by_width(1.3, 3)) add_searched_splits(best.candidate);
    simulate_the_best();
    if (estimates_.empty()) std::rethrow_exception(first_error_);
    return {ranked(), candidate_count_};
  }

 private:
  // Before any candidate has shown what the rest of the job is like.
  Pricing first_pricing(int tp) const {
    const Degrees degrees = *std::ranges::find(request_.degrees, tp, &Degrees::tp);
    const int64_t rows = ceiling_of(request_.row_count, degrees.replica_count());
    const int64_t usual = request_.keeps_share_whole ? rows : usual_micro_batch(rows, degrees.pp);
    const int64_t size = request_.micro_batch > 0 ? std::min(request_.micro_batch, rows) : usual;
    return estimator_.pricing_for({{degrees}, nullptr, 3, size, ceiling_of(rows, size)});
  }

  PlannedModel::SplitRef first_split(int tp) {
    const Network& network = request_.cluster.network;
    if (tp == 1 || request_.splitter == Splitter::kAnnotations)
      return model_.annotated(tp, network);
    if (request_.splitter != Splitter::kPropagation) {
      return request_.sequence_parallel == true ? model_.sequence_parallel(tp, network)
                                                : model_.megatron(tp, network);
    }
    const Pricing pricing = first_pricing(tp);
    const SplitSearch search{model_.places(), pricing, model_.annotations_for(tp)};
    return model_.traced("propagated", search_splits(search, Method::kPropagation), network);
  }

  // The best candidate of each tp degree that another splitting could make the best of all.
  std::vector<Scored> promising_by_width(double most_gain, size_t most_widths) const {
    std::vector<Scored> found;
    if (request_.splitter != Splitter::kDynamic && request_.splitter != Splitter::kRecursive)
      return found;
    const std::vector<Scored> all = shortlist();
    std::set<int> seen{1};
    for (const Scored& scored : all) {
      const bool is_close =
          scored.score.excess_bytes > 0 || scored.score.seconds < most_gain * all[0].score.seconds;
      if (is_close && found.size() < most_widths &&
          seen.insert(scored.candidate.arrangement.degrees.tp).second)
        found.push_back(scored);
    }
    return found;
  }

  // The search looks for the fastest splitting within the memory of each of the two usual ones.
  void add_searched_splits(const Candidate& best) {
    const Pricing pricing = estimator_.pricing_for(best);
    const int tp = pricing.axis.size;
    const SplitSearch search{model_.places(), pricing, model_.annotations_for(tp),
                             request_.sequence_parallel != false};
    const Method method =
        request_.splitter == Splitter::kDynamic ? Method::kDynamic : Method::kRecursive;
    for (const PlannedModel::SplitRef& usual : std::vector(splits_[tp])) {
      const double limit = pricing.price_of(model_.usage(), usual->plan, usual->trace).bytes;
      TensorPlan plan = search_splits(search, method, limit);
      if (is_new(plan))
        add_split(model_.traced("searched", std::move(plan), request_.cluster.network));
    }
  }

  bool is_new(const TensorPlan& plan) {
    return std::ranges::none_of(splits_[plan.axis().size],
                                [&](const auto& other) { return other->plan == plan; });
  }

  void add_split_if_new(const PlannedModel::SplitRef& split) {
    if (is_new(split->plan)) add_split(split);
  }

  std::vector<int64_t> micro_batches_for(int64_t rows, const Degrees& degrees) const {
    if (request_.micro_batch > 0) return {std::min(request_.micro_batch, rows)};
    if (request_.own_schedule) return {ceiling_of(rows, request_.own_schedule->micro_batch_count)};
    if (request_.keeps_share_whole) return {rows};
    if (request_.takes_usual_micro_batch) return {usual_micro_batch(rows, degrees.pp)};
    if (degrees.cp > 1 && request_.is_context_open) return {1};
    std::set<int64_t> sizes;
    for (int64_t count = 1; count < 2 * rows; count *= 2) sizes.insert(ceiling_of(rows, count));
    // Sizes within a quarter of each other differ little.
    int64_t last = 0;
    for (const int64_t size : divisors_of(rows)) {
      if (size * 4 > last * 5) sizes.insert(last = size);
    }
    return {sizes.rbegin(), sizes.rend()};
  }

  // Where nothing is sharded, gathering once in a step is merely the least work.
  std::vector<int> zero_stages_for(const Degrees& degrees) const {
    if (request_.zero_stage > 0) return {request_.zero_stage};
    const bool may_free = !request_.keeps_weights_gathered;
    if (degrees.fsdp > 1 || request_.offloads_parameters)
      return may_free ? std::vector{3, 2, 1} : std::vector{2, 1};
    if (!request_.is_always_sharded) return {3};
    return may_free ? std::vector{1, 3} : std::vector{1};
  }

  void add_split(const PlannedModel::SplitRef& split) {
    splits_[split->plan.axis().size].push_back(split);
    for (const Degrees& degrees : request_.degrees) {
      if (degrees.tp != split->plan.axis().size) continue;
      const int64_t rows = ceiling_of(request_.row_count, degrees.replica_count());
      const std::vector<int64_t> sizes = micro_batches_for(rows, degrees);
      const std::vector<Arrangement> arrangements =
          request_.order ? std::vector<Arrangement>{{degrees, *request_.order}}
                         : arrangements_of(degrees, request_.cluster.network);
      for (Arrangement arrangement : arrangements) {
        if (degrees.cp > 1)
          arrangement.head_ways = estimator_.best_head_ways({arrangement, split, 3, sizes.back()});
        for (const int zero_stage : zero_stages_for(degrees)) {
          for (const int64_t size : sizes)
            add_schedules({arrangement, split, zero_stage, size, ceiling_of(rows, size)});
        }
      }
    }
  }

  std::vector<int> stage_counts_for(const std::string& name, int ranks) {
    if (request_.cuts) return {static_cast<int>(request_.cuts->size()) + 1};
    if (request_.stages_per_rank > 0) return {ranks * request_.stages_per_rank};
    std::vector<int> counts{ranks * usual_stages_per_rank(name)};
    if (request_.takes_usual_stage_count || !pattern_named(name).loops) return counts;
    for (const int chunks : {3, 4, 6, 8}) {
      if (ranks * chunks <= place_count()) counts.push_back(ranks * chunks);
    }
    return counts;
  }

  int place_count() {
    return place_count_ > 0 ? place_count_ : place_count_ = estimator_.place_count();
  }

  // The first schedule is always tried, so that a request that cannot be met gets its error.
  bool is_worth_trying(const Candidate& candidate, bool is_first) {
    const Degrees& degrees = candidate.arrangement.degrees;
    const bool has_places = request_.cuts || candidate.stage_count <= place_count();
    if (is_first) return has_places || degrees.pp == least_pipeline();
    // Putting off weight gradients would keep a sharded stage's gradients whole.
    const bool is_sharded = request_.is_sharded(degrees) && candidate.zero_stage > 1;
    const bool is_interleaved = pattern_named(candidate.schedule).loops;
    const bool suits = is_interleaved ? candidate.stage_count > degrees.pp
                                      : candidate.stage_count ==
                                            degrees.pp * usual_stages_per_rank(candidate.schedule);
    return has_places && suits && !(is_sharded && candidate.splits_backward);
  }

  int least_pipeline() {
    if (least_pipeline_ == 0)
      least_pipeline_ = std::ranges::min(request_.degrees, {}, &Degrees::pp).pp;
    return least_pipeline_;
  }

  // An encoder is spread by the schedules that give a rank several stages.
  std::vector<std::string> schedules_for(int ranks) {
    std::vector<std::string> names = request_.schedules;
    if (!estimator_.can_spread_encoder(ranks)) return names;
    std::erase_if(names, [](const std::string& name) { return usual_stages_per_rank(name) == 1; });
    return names.empty() ? request_.schedules : names;
  }

  void add_schedules(Candidate candidate) {
    const int ranks = candidate.arrangement.degrees.pp;
    if (ranks > least_pipeline() && !request_.cuts && ranks > place_count()) return;
    candidate.stage_count = ranks;
    const Estimator::Sketch sketch = estimator_.sketch(candidate);
    const auto add = [&] { keep({estimator_.rough_score(sketch, candidate), candidate}); };
    if (ranks == 1 || request_.own_schedule) {
      if (ranks > 1 && request_.own_schedule)
        candidate.stage_count = request_.own_schedule->stage_count();
      add();
      return;
    }
    const std::vector<std::string> names = schedules_for(ranks);
    for (const std::string& name : names) {
      candidate.schedule = name;
      candidate.splits_backward = pattern_named(name).splits_backward;
      for (const int count : stage_counts_for(name, ranks)) {
        candidate.stage_count = count;
        if (is_worth_trying(candidate, name == names[0])) add();
      }
    }
  }

  void keep(const Scored& scored) {
    ++candidate_count_;
    const Candidate& candidate = scored.candidate;
    std::vector<Scored>& best =
        kept_[{key_of(candidate), candidate.schedule, candidate.stage_count}];
    if (best.size() == kKeptCandidates && scored.score >= best.back().score) return;
    best.insert(std::ranges::upper_bound(best, scored.score, {}, &Scored::score), scored);
    if (best.size() > kKeptCandidates) best.pop_back();
    // A rough score may hold that a plan fits when it does not, so a leaner one is kept too.
    Scored& lean = leanest_.try_emplace(key_of(candidate), scored).first->second;
    const auto leanness = [](const Scored& other) {
      return std::tuple(other.candidate.micro_batch, -other.candidate.zero_stage,
                        other.candidate.stage_count, other.score);
    };
    if (leanness(scored) < leanness(lean)) lean = scored;
  }

  std::vector<Scored> shortlist() const {
    std::vector<Scored> all;
    for (const auto& [key, best] : kept_) all.insert(all.end(), best.begin(), best.end());
    for (const auto& [key, lean] : leanest_) all.push_back(lean);
    std::ranges::stable_sort(all, {}, &Scored::score);
    return all;
  }

  // Those that users would try first, such as dp alone, are always explained.
  bool is_plain(const Degrees& degrees) const {
    return degrees.ep == 1 &&
           std::ranges::count(
               std::array{degrees.pp, degrees.dp, degrees.fsdp, degrees.cp, degrees.tp}, 1) >= 4;
  }

  void simulate_the_best() {
    std::optional<Score> best;
    std::map<Degrees, size_t> tries;
    std::set<std::array<int, 4>> shapes;
    for (const auto& [rough, candidate] : shortlist()) {
      const bool could_win =
          !best || best->excess_bytes > 0 || rough < Score{0, best->seconds * 1.02};
      const bool is_first = !tries.contains(key_of(candidate));
      // Runners-up that only shard their replicas differently would explain little.
      const Degrees& degrees = candidate.arrangement.degrees;
      const bool is_new_shape =
          shapes.size() < kShownShapes &&
          shapes.insert({degrees.pp, degrees.tp, degrees.cp, degrees.ep}).second;
      const bool is_shown =
          is_first ? is_new_shape || is_plain(degrees) : tries[key_of(candidate)] < kKeptCandidates;
      if (!is_shown && !(could_win && estimates_.size() < kMostSimulated)) continue;
      ++tries[key_of(candidate)];
      try {
        const Score score = estimates_.emplace_back(estimator_.estimate(candidate, false)).score;
        best = std::min(best.value_or(score), score);
      } catch (const Error&) {
        if (!first_error_) first_error_ = std::current_exception();
      }
    }
  }

  std::vector<Estimate> ranked() {
    std::ranges::stable_sort(estimates_, {}, &Estimate::score);
    for (size_t index = 0; index < std::min(kRefined, estimates_.size()); ++index) {
      if (estimates_[index].candidate.stage_count == 1 || request_.cuts) continue;
      Estimate refined = estimator_.estimate(estimates_[index].candidate, true);
      if (refined.score < estimates_[index].score) estimates_[index] = std::move(refined);
    }
    // Lowering changes a score, so another estimate may come to the front.
    while (true) {
      std::ranges::stable_sort(estimates_, {}, &Estimate::score);
      const auto best = std::span(estimates_).first(std::min(kRefined, estimates_.size()));
      const auto next = std::ranges::find(best, false, &Estimate::is_lowered);
      if (next == best.end()) break;
      *next = estimator_.lowered(std::move(*next));
    }
    const Degrees winner = key_of(estimates_[0].candidate);
    std::set<std::tuple<Degrees, std::string, std::string, int>> seen;
    std::vector<Estimate> shown;
    for (Estimate& estimate : estimates_) {
      const Candidate& own = estimate.candidate;
      const bool is_unseen =
          key_of(own) == winner
              ? seen.emplace(winner, own.split->name, own.schedule, own.zero_stage).second
              : seen.emplace(key_of(own), "", "", 0).second;
      if (is_unseen) shown.push_back(std::move(estimate));
    }
    return shown;
  }

  PlannedModel& model_;
  const JobRequest& request_;
  Estimator estimator_;
  // By tp degree.
  std::map<int, std::vector<PlannedModel::SplitRef>> splits_;
  std::map<std::tuple<Degrees, std::string, int>, std::vector<Scored>> kept_;
  std::map<Degrees, Scored> leanest_;
  std::vector<Estimate> estimates_;
  std::exception_ptr first_error_;
  int64_t candidate_count_ = 0;
  int place_count_ = 0;
  int least_pipeline_ = 0;
};

}  // namespace

Ranking search_job(PlannedModel& model, const JobRequest& request) {
  if (request.degrees.empty() || request.row_count < 1) fail("a job needs ranks and samples");
  return JobSearch(model, request).run();
}

}  // namespace shardwright
