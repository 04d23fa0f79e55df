#include "simulator.h"

#include <bit>
#include <cmath>
#include <set>

#include "../support.h"
#include "shardwright/core/error.h"
#include "shardwright/core/reshard/routes.h"

namespace shardwright::testing {
namespace {

using Values = std::vector<double>;
using Shards = std::map<int, Values>;

void expect(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(fault);
}

bool is_close(double first, double second) {
  return std::abs(first - second) <= 1e-9 * (1 + std::abs(first));
}

double combined(double first, double second, ReduceOp reduce) {
  if (reduce == ReduceOp::kMax || reduce == ReduceOp::kAny) return std::max(first, second);
  if (reduce == ReduceOp::kMin || reduce == ReduceOp::kAll) return std::min(first, second);
  return reduce == ReduceOp::kProduct ? first * second : first + second;
}

Values reduced(const std::vector<Values>& shares, ReduceOp reduce) {
  Values result = shares[0];
  for (size_t index = 0; index < result.size(); ++index) {
    for (size_t share = 1; share < shares.size(); ++share) {
      result[index] = combined(result[index], shares[share].at(index), reduce);
    }
    if (reduce == ReduceOp::kAverage) result[index] /= static_cast<double>(shares.size());
  }
  return result;
}

Shards all_reduced(const Shards& shards, const Pending& pending, const Mesh& mesh) {
  Shards result;
  for (int index = 0; index < mesh.size(); ++index) {
    std::vector<Values> shares;
    for (const int member : mesh.ranks_along(pending.parts, mesh.coordinate_at(index))) {
      shares.push_back(shards.at(member));
    }
    result[mesh.ranks()[index]] = reduced(shares, pending.reduce);
  }
  return result;
}

Values dense_value(Shards shards, const Layout& layout, const Mesh& mesh) {
  for (const Pending& pending : layout.pending()) shards = all_reduced(shards, pending, mesh);
  Values dense(element_count(layout.shape()), NAN);
  for (int index = 0; index < mesh.size(); ++index) {
    const Shape positions = positions_held(layout, mesh.coordinate_at(index));
    const Values& shard = shards.at(mesh.ranks()[index]);
    expect(shard.size() == positions.size(), "a shard has the wrong size");
    for (size_t offset = 0; offset < shard.size(); ++offset) {
      double& value = dense[positions[offset]];
      expect(!std::isnan(shard[offset]), "an element was never written");
      expect(std::isnan(value) || is_close(value, shard[offset]), "replicas differ");
      value = shard[offset];
    }
  }
  return dense;
}

Shards initial_shards(const Layout& layout, const Mesh& mesh) {
  Shards shards;
  for (int index = 0; index < mesh.size(); ++index) {
    const Coordinate coordinate = mesh.coordinate_at(index);
    uint64_t share = 1;
    for (const Pending& pending : layout.pending()) {
      share = mix_hash(share, position_in(pending.parts, coordinate));
    }
    Values& shard = shards[mesh.ranks()[index]];
    for (const int64_t position : positions_held(layout, coordinate)) {
      shard.push_back(static_cast<double>(mix_hash(share, position) % 4000) / 1000 - 2);
    }
  }
  return shards;
}

Values packed(const Values& shard, const std::vector<Overlap>& overlaps) {
  Values message;
  for (const int64_t offset : offsets_of(overlaps, &Overlap::source))
    message.push_back(shard.at(offset));
  return message;
}

void unpack(Values& shard, const std::vector<Overlap>& overlaps, const Values& message) {
  const Shape offsets = offsets_of(overlaps, &Overlap::target);
  expect(offsets.size() == message.size(), "a message has the wrong size");
  for (size_t index = 0; index < offsets.size(); ++index) {
    expect(std::isnan(shard.at(offsets[index])), "a rank received what it already has");
    shard[offsets[index]] = message[index];
  }
}

class StepRun {
 public:
  StepRun(const Step& step, const Shards& shards) : step_(step), shards_(shards) {
    Routes routes(step);
    for (const Mesh* mesh : {step.from_mesh, step.to_mesh}) {
      for (const int rank : mesh->ranks()) {
        if (!routes_.contains(rank)) send(rank, routes_[rank] = routes.of(rank));
      }
    }
  }

  Shards run() {
    for (const auto& [rank, own] : routes_) {
      for (const int member : own.members) {
        expect(routes_.at(member).members == own.members, "ranks disagree on their group");
      }
    }
    if (step_.kind == StepKind::kAllReduce) {
      // A piece is folded in two buffers, which are gone before the result is made.
      for (const auto& [rank, shard] : shards_) buffers[rank] = std::ssize(shard);
      return all_reduced(shards_, {step_.reduce, step_.parts}, *step_.from_mesh);
    }
    Shards result;
    for (int index = 0; index < step_.to_mesh->size(); ++index) {
      const int rank = step_.to_mesh->ranks()[index];
      result[rank] = receive(rank, step_.to_mesh->coordinate_at(index));
    }
    expect(mail_.empty(), "a message was never received");
    return result;
  }

  // By rank, the elements of its packed messages, as if none could be sent from where it lies.
  std::map<int, int64_t> buffers;

 private:
  void send(int rank, const RankRoutes& own) {
    std::map<int, Values> pieces;
    for (const Transfer& transfer : own.sent) {
      const auto [piece, is_new] =
          pieces.try_emplace(transfer.piece, packed(shards_.at(rank), transfer.overlaps));
      if (step_.reduces()) {
        // A reduce-scatter packs one piece at a time.
        buffers[rank] = std::max(buffers[rank], transfer.count);
      } else if (is_new && step_.kind != StepKind::kAllGather) {
        buffers[rank] += transfer.count;
      }
      mail_[{rank, transfer.peer}] = piece->second;
    }
  }

  Values take(int sender, int receiver) {
    auto message = mail_.extract({sender, receiver});
    expect(!message.empty(), "a rank waits for a message that is never sent");
    return std::move(message.mapped());
  }

  Values receive(int rank, const Coordinate& coordinate) {
    const RankRoutes& own = routes_.at(rank);
    Values shard(element_count(step_.to->local_shape(coordinate)), NAN);
    Values kept = own.kept.empty() ? Values{} : packed(shards_.at(rank), own.kept);
    if (step_.reduces() && !kept.empty()) {
      std::vector<Values> shares{kept};
      for (const int member : own.members) {
        if (member != rank) shares.push_back(take(member, rank));
      }
      kept = reduced(shares, step_.reduce);
      // Shares after the first arrive in a second buffer, which the own piece then takes over.
      const int64_t count = std::ssize(kept);
      buffers[rank] =
          own.members.size() > 2 ? buffers[rank] + count : std::max(buffers[rank], count);
    }
    const bool takes_neutral =
        step_.kind == StepKind::kMakePending && has_neutral_share(step_.reduce);
    if (!takes_neutral || position_in(step_.parts, coordinate) == 0) unpack(shard, own.kept, kept);
    if (takes_neutral) {
      std::ranges::replace_if(
          shard, [](double value) { return std::isnan(value); },
          step_.reduce == ReduceOp::kProduct ? 1 : 0);
    }
    for (const Transfer& transfer : own.received) {
      unpack(shard, transfer.overlaps, take(transfer.peer, rank));
      buffers[rank] += transfer.count;
    }
    return shard;
  }

  const Step& step_;
  const Shards& shards_;
  std::map<int, RankRoutes> routes_;
  std::map<std::pair<int, int>, Values> mail_;
};

int64_t size_on(const Shards& shards, int rank) {
  return shards.contains(rank) ? std::ssize(shards.at(rank)) : 0;
}

void run_plan(Simulation& simulation, const ReshardPlan& plan, LayoutRef current,
              const Mesh& from_mesh, const LayoutRef& to, const Mesh& to_mesh) {
  const Shards source = initial_shards(*current, from_mesh);
  const Values expected = dense_value(source, *current, from_mesh);
  Shards shards = source;
  for (const Step& step : plan) {
    expect(step.from == current, "a step does not start where the last one ended");
    StepRun run(step, shards);
    Shards next = run.run();
    for (const Mesh* mesh : {step.from_mesh, step.to_mesh}) {
      for (const int rank : mesh->ranks()) {
        // The caller keeps the source until the end.
        const int64_t waypoint = &step == plan.data() ? 0 : size_on(shards, rank);
        simulation.peak[rank] =
            std::max(simulation.peak[rank],
                     size_on(source, rank) + waypoint + run.buffers[rank] + size_on(next, rank));
      }
    }
    shards = std::move(next);
    current = step.to;
  }
  expect(current == to, "the plan ends in another layout");
  expect(std::ranges::equal(dense_value(shards, *to, to_mesh), expected, is_close),
         "the value changed");
  for (const auto& [rank, peak] : simulation.peak) {
    simulation.own[rank] = size_on(source, rank) + size_on(shards, rank);
  }
}

double seconds_for(const std::map<int, int64_t>& counts, int rank, const Network& network) {
  double latency = network.levels[0].link.latency_seconds;
  double transfer = 0;
  for (const auto& [peer, count] : counts) {
    const Link& link = network.levels[network.level_between(rank, peer)].link;
    latency = std::max(latency, link.latency_seconds);
    transfer += static_cast<double>(count * Cost::kNominalElementSize) / link.bytes_per_second;
  }
  return latency * static_cast<double>(std::bit_width(counts.size())) + transfer;
}

}  // namespace

Simulation simulate(const ReshardPlan& plan, const LayoutRef& from, const Mesh& from_mesh,
                    const LayoutRef& to, const Mesh& to_mesh) {
  Simulation simulation;
  try {
    run_plan(simulation, plan, from, from_mesh, to, to_mesh);
  } catch (const std::logic_error& error) {
    simulation.fault = error.what();
  }
  return simulation;
}

double direct_exchange_seconds(const Layout& from, const Layout& to, const Mesh& mesh,
                               const Network& network) {
  std::map<int, Shape> held;
  for (int index = 0; index < mesh.size(); ++index) {
    held[mesh.ranks()[index]] = positions_held(from, mesh.coordinate_at(index));
  }
  std::map<int, std::map<int, int64_t>> sent;
  std::map<int, std::map<int, int64_t>> received;
  for (int index = 0; index < mesh.size(); ++index) {
    const int rank = mesh.ranks()[index];
    const Shape wanted = positions_held(to, mesh.coordinate_at(index));
    for (const int peer : mesh.ranks_along(from.split_parts(), mesh.coordinate_at(index))) {
      Shape common;
      std::ranges::set_intersection(held.at(peer), wanted, std::back_inserter(common));
      if (peer != rank && !common.empty())
        sent[peer][rank] = received[rank][peer] = std::ssize(common);
    }
  }
  double seconds = 0;
  for (const auto* direction : {&sent, &received}) {
    for (const auto& [rank, counts] : *direction)
      seconds = std::max(seconds, seconds_for(counts, rank, network));
  }
  return seconds;
}

}  // namespace shardwright::testing
