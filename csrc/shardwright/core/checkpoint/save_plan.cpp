#include "shardwright/core/checkpoint/save_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "shardwright/core/checkpoint/layout_json.h"
#include "shardwright/core/checkpoint/safetensors.h"
#include "shardwright/core/checkpoint/values.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Smaller tensors share a writer, so that a load finds them all in a few files.
constexpr int64_t kLeastBytesOfTurn = 1U << 20U;

// A rank's state, what is known about its objects, and its tensors, each as a dict value.
using StateDescription = std::array<Json, 3>;

bool is_saved_split(const TensorToSave& tensor) {
  return tensor.layout->is_split() && element_count(tensor.layout->shape()) > 0;
}

// It leaves out the mesh's ranks, since copies of a tensor may lie on several meshes.
Json describe_saved_tensors(const std::vector<TensorToSave>& tensors) {
  std::map<LayoutRef, std::string> layouts;
  Json::Members described;
  for (const TensorToSave& tensor : tensors) {
    Json::Members fields{{"dtype", tensor.dtype}, {"shape", Json::list_of(tensor.layout->shape())}};
    if (is_saved_split(tensor)) {
      std::string& layout = layouts[tensor.layout];
      if (layout.empty()) layout = layout_to_json(*tensor.layout).dump();
      fields.emplace_back("mesh", Json::list_of(tensor.mesh->shape()));
      fields.emplace_back("layout", layout);
    }
    described.emplace_back(tensor.name, Json::object(std::move(fields)));
  }
  return dict_value(std::move(described));
}

bool are_descriptions_equal(const CheckpointRanks& ranks, const StateDescription& own) {
  const Outcome outcome = ranks.agree("whether the saved states are equal", [&] {
    uint64_t hash = 0;
    for (const Json& value : own) {
      for (const char letter : value.dump()) hash = mix_hash(hash, static_cast<uint8_t>(letter));
    }
    return Vote{.compared = {static_cast<int64_t>(hash)}};
  });
  return !outcome.differs[0];
}

// Each entry is a rank, followed by the three parts of its description, or null for no news.
void merge_descriptions_into(StateDescription& known, const std::vector<std::string>& entries) {
  Json::List parsed;
  parsed.reserve(entries.size());
  for (const std::string& entry : entries) parsed.push_back(Json::parse(entry));
  for (size_t part = 0; part < known.size(); ++part) {
    std::vector<RankValue> values;
    if (known[part] != Json()) values.push_back({0, &known[part]});
    for (const Json& entry : parsed) {
      const Json& value = entry.item(part + 1);
      if (value != Json()) values.push_back({static_cast<int>(entry.item(0).count()), &value});
    }
    if (!values.empty()) known[part] = merge_values(values, "");
  }
}

// The first rank publishes its description, and then ever larger samples of the others publish
// what is still unknown of theirs. What thousands of ranks have in common is thus sent a few times.
StateDescription merge_descriptions(const CheckpointRanks& ranks, StateDescription own) {
  if (are_descriptions_equal(ranks, own)) return own;
  const auto ticket = static_cast<int64_t>(mix_hash(mix_hash(0, ranks.rank), 0) % ranks.count);
  StateDescription known;
  Outcome outcome;
  for (int64_t sample = 1; sample == 1 || outcome.sums[0] > 0; sample *= 4) {
    outcome = ranks.agree("the differences between the saved states", [&] {
      merge_descriptions_into(known, outcome.gathered);
      Json::List entry{ranks.rank};
      bool has_news = false;
      for (size_t part = 0; part < own.size(); ++part) {
        const std::optional<Json> news = value_beyond(known[part], own[part]);
        has_news = has_news || news;
        entry.push_back(news.value_or(Json()));
      }
      Vote vote{.sums = {has_news ? 1 : 0}};
      if (has_news && (sample == 1 ? ranks.rank == 0 : ticket < sample))
        vote.gathered.push_back(Json::list(std::move(entry)).dump());
      return vote;
    });
  }
  return known;
}

// Makes one rank's plan, by steps between which the ranks agree.
class SavePlanner {
 public:
  SavePlanner(const CheckpointRanks& ranks, const std::vector<TensorToSave>& tensors,
              int64_t piece_bytes)
      : ranks_(ranks), own_(tensors), piece_bytes_(piece_bytes) {}

  SavePlan plan(const Json& state, const Json& about) {
    StateDescription merged =
        merge_descriptions(ranks_, {state, about, describe_saved_tensors(own_)});
    manifest_.rank_count = ranks_.count;
    manifest_.state = std::move(merged[0]);
    manifest_.about = std::move(merged[1]);
    holders_ = ranks_.agree("who holds the saved tensors", [&] {
      list_tensors(merged[2]);
      return count_holders();
    });
    const Outcome meshes = ranks_.agree("who writes the saved tensors", [&] { return deal_out(); });
    for (const std::string& entry : meshes.gathered) add_mesh(Json::parse(entry));
    std::vector<TensorShare> shares;
    shares.reserve(own_.size());
    for (const TensorToSave& tensor : own_) shares.push_back(share_of(tensor));
    return {std::move(manifest_), std::move(shares)};
  }

 private:
  void list_tensors(const Json& described) {
    std::map<std::string, std::pair<LayoutRef, int64_t>> layouts;
    for (const auto& [name, fields] : described.member("dict").members()) {
      StoredTensor tensor{name, fields.member("dtype").string(), fields.member("shape").counts()};
      const Json* const mesh = fields.find("mesh");
      const std::vector<int>& shape =
          mesh_shapes_.emplace_back(mesh != nullptr ? ints_in(*mesh) : std::vector{1});
      auto& [layout, bytes] = layouts[fields.dump()];
      if (!layout) {
        layout = mesh != nullptr ? layout_from_json(Json::parse(fields.member("layout").string()),
                                                    tensor.shape, shape)
                                 : Layout::replicated(tensor.shape);
        bytes = layout->largest_local_count() * dtype_bytes(tensor.dtype);
      }
      tensor.layout = layout;
      shard_bytes_.push_back(bytes);
      manifest_.tensor_by_name[name] = manifest_.tensors.size();
      manifest_.tensors.push_back(std::move(tensor));
    }
  }

  bool holds(const TensorToSave& tensor) const {
    return tensor.mesh == nullptr || tensor.mesh->index_of(ranks_.rank);
  }
  // A *copy* is a mesh that holds all of a tensor. Each holder of an unsplit tensor is one.
  bool leads_copy(const TensorToSave& tensor) const {
    return is_saved_split(tensor) ? tensor.mesh->ranks()[0] == ranks_.rank : holds(tensor);
  }

  // For each tensor, the sums count its holders and then its copies.
  Vote count_holders() const {
    const size_t count = manifest_.tensors.size();
    Vote vote{std::vector<uint8_t>(count), Shape(2 * count)};
    for (const TensorToSave& tensor : own_) {
      const size_t index = manifest_.tensor_by_name.at(tensor.name);
      vote.flags[index] = tensor.may_differ ? 1 : 0;
      vote.sums[2 * index] = holds(tensor) ? 1 : 0;
      vote.sums[2 * index + 1] = leads_copy(tensor) ? 1 : 0;
    }
    return vote;
  }

  // Gives the tensors to their copies and replicas in turn, the largest first. Returns for each
  // tensor the copy that writes it, or -1 if its mesh is known without asking.
  Shape take_turns() {
    const auto job = std::make_shared<Mesh>(Mesh::of_shape({ranks_.count}));
    std::vector<size_t> order(manifest_.tensors.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t index) { return -shard_bytes_[index]; });
    Shape chosen(order.size(), -1);
    int64_t turn = 0;
    int64_t bytes_of_turn = 0;
    for (const size_t index : order) {
      StoredTensor& tensor = manifest_.tensors[index];
      const bool may_differ = holders_.flags[index] != 0;
      const int64_t bytes = shard_bytes_[index];
      int64_t copies = holders_.sums[2 * index + 1];
      int64_t replicas = 1;
      if (bytes == 0 || (copies == ranks_.count && !tensor.layout->is_split() && !may_differ)) {
        tensor.mesh = job;
        replicas = ranks_.count;
        copies = 1;
      } else {
        if (copies == 0) fail(tensor.name, " is not whole: some ranks of its mesh do not save it");
        chosen[index] = may_differ ? 0 : turn % copies;
        for (const int size : mesh_shapes_[index]) replicas *= size;
        replicas /= position_count(tensor.layout->split_parts());
      }
      tensor.first_writer = static_cast<int>(turn / copies % replicas);
      tensor.writer_count = static_cast<int>(std::min((bytes - 1) / piece_bytes_ + 1, replicas));
      if (copies * replicas == 1) continue;
      bytes_of_turn += bytes;
      if (bytes_of_turn < kLeastBytesOfTurn) continue;
      turn += copies > 1 ? 1 : tensor.writer_count;
      bytes_of_turn = 0;
    }
    return chosen;
  }

  // The leader of each chosen copy publishes its ranks, and the tensors that they write.
  Vote deal_out() {
    const Shape chosen = take_turns();
    std::map<const Mesh*, Json::List> led;
    for (const TensorToSave& tensor : own_) {
      const size_t index = manifest_.tensor_by_name.at(tensor.name);
      if (leads_copy(tensor) && holders_.sums_before[2 * index + 1] == chosen[index])
        led[is_saved_split(tensor) ? tensor.mesh : nullptr].emplace_back(
            static_cast<int64_t>(index));
    }
    Vote vote;
    for (auto& [mesh, indices] : led) {
      const Json ranks = Json::list_of(mesh != nullptr ? mesh->ranks() : std::vector{ranks_.rank});
      vote.gathered.push_back(Json::list({ranks, Json::list(std::move(indices))}).dump());
    }
    return vote;
  }

  void add_mesh(const Json& entry) {
    const Shape indices = entry.item(1).counts();
    const auto mesh = std::make_shared<Mesh>(mesh_shapes_[indices[0]], ints_in(entry.item(0)));
    for (const int64_t index : indices) manifest_.tensors[index].mesh = mesh;
  }

  TensorShare share_of(const TensorToSave& tensor) const {
    TensorShare share{manifest_.tensor_by_name.at(tensor.name)};
    if (!holds(tensor) || shard_bytes_[share.stored] == 0) return share;
    const StoredTensor& stored = manifest_.tensors[share.stored];
    const Parts& split = stored.layout->split_parts();
    const Coordinate coordinate =
        split.empty() ? Coordinate{}
                      : tensor.mesh->coordinate_of(ranks_.rank).value_or(Coordinate{});
    share.held = regions_held(*stored.layout, coordinate, piece_bytes_ / dtype_bytes(stored.dtype));
    share.position = position_in(split, coordinate);
    if (holders_.flags[share.stored] == 0)
      share.replica_count = holders_.sums[2 * share.stored] / position_count(split);
    const std::vector<int> writers = writers_of_shard(stored, share.position);
    share.is_reference = writers[0] == ranks_.rank;
    for (size_t piece = 0; piece < share.held.size(); ++piece)
      share.writes.push_back(writers[piece % writers.size()] == ranks_.rank);
    return share;
  }

  const CheckpointRanks& ranks_;
  const std::vector<TensorToSave>& own_;
  int64_t piece_bytes_;
  Manifest manifest_;
  // These two go by the manifest's tensors.
  std::vector<std::vector<int>> mesh_shapes_;
  Shape shard_bytes_;
  Outcome holders_;
};

// Each entry is a rank, the position of its shard, and its checksum.
void expect_equal_checksums(const std::string& name, const std::vector<std::string>& entries) {
  std::map<int64_t, std::map<int64_t, std::vector<int>>> shards;
  for (const std::string& entry : entries) {
    const Shape fields = Json::parse(entry).counts();
    shards[fields[1]][fields[2]].push_back(static_cast<int>(fields[0]));
  }
  for (const auto& [position, ranks_by_checksum] : shards) {
    std::map<int, std::string> sides;
    for (const auto& [checksum, ranks] : ranks_by_checksum) sides[ranks[0]] = describe_ranks(ranks);
    if (sides.size() == 1) continue;
    // Ranks that were seeded apart are all sides of their own.
    constexpr int kMostSides = 8;
    std::string text;
    int count = 0;
    for (const auto& [first, side] : sides) {
      if (count++ < kMostSides) text += (text.empty() ? "" : " than on ranks ") + side;
    }
    fail(name, " counts as replicated, but has other values on ranks ", text);
  }
}

}  // namespace

SavePlan plan_save(const CheckpointRanks& ranks, const Json& state, const Json& about,
                   const std::vector<TensorToSave>& tensors, int64_t piece_bytes) {
  return SavePlanner(ranks, tensors, piece_bytes).plan(state, about);
}

void check_shares(const CheckpointRanks& ranks, const SavePlan& plan,
                  const std::vector<uint32_t>& checksums) {
  const std::vector<StoredTensor>& tensors = plan.manifest.tensors;
  // For each tensor, one sum counts the written elements. In the other, each replica adds a hash of
  // its shard, and the reference takes its own away for all of them, which leaves zero if they are
  // equal.
  const Outcome totals = ranks.agree("whether replicas are equal", [&] {
    Vote vote{.sums = Shape(2 * tensors.size())};
    for (size_t index = 0; index < plan.shares.size(); ++index) {
      const TensorShare& share = plan.shares[index];
      for (size_t piece = 0; piece < share.held.size(); ++piece) {
        if (share.writes[piece])
          vote.sums[2 * share.stored] += element_count(shape_of_region(share.held[piece].region));
      }
      if (share.replica_count == 1) continue;
      const uint64_t hash = mix_hash(mix_hash(mix_hash(1, share.position), checksums[index]), 0);
      const uint64_t weight = share.is_reference ? 1 - share.replica_count : 1;
      vote.sums[2 * share.stored + 1] = static_cast<int64_t>(hash * weight);
    }
    return vote;
  });
  for (size_t stored = 0; stored < tensors.size(); ++stored) {
    const std::string& name = tensors[stored].name;
    const int64_t written = totals.sums[2 * stored];
    const int64_t count = element_count(tensors[stored].shape);
    if (written == count && totals.sums[2 * stored + 1] == 0) continue;
    const Outcome reports = ranks.agree("which replicas differ", [&] {
      if (written != count)
        fail(name, " is not whole: its pieces hold ", written, " of its ", count, " elements");
      const auto share = std::ranges::find(plan.shares, stored, &TensorShare::stored);
      if (share == plan.shares.end() || share->replica_count == 1) return Vote{};
      const int64_t checksum = checksums[share - plan.shares.begin()];
      return Vote{.gathered = {Json::list({ranks.rank, share->position, checksum}).dump()}};
    });
    ranks.run("which replicas differ", [&] { expect_equal_checksums(name, reports.gathered); });
  }
}

}  // namespace shardwright
