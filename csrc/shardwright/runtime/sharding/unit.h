#pragma once

#include <torch/csrc/autograd/variable.h>

#include "shardwright/runtime/comm/side_stream.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/sharding/buffer_pool.h"
#include "shardwright/runtime/tensor/impl.h"
#include "shardwright/runtime/tensor/write_watch.h"

namespace shardwright {

struct UnitOptions {
  // By default the parameters' own type, and the one that is computed in.
  std::optional<at::ScalarType> compute_type;
  std::optional<at::ScalarType> reduce_type;
  // Whether shards, their gradients and so the optimizer's state stay on the host.
  bool offloads = false;
  bool pins_memory = false;
  // ZeRO 1 and 2: the gathered parameters are kept, and gathered again only after they change.
  bool stays_gathered = false;
  // ZeRO 1: a step's micro-batches add up whole gradients, which are reduced once.
  bool keeps_whole_gradients = false;
};

// Parameters that are gathered and reduced together, as one flat buffer. Each exists twice: as the
// ragged *shard* that optimizers see, and as the *gathered* leaf that modules compute with.
class Unit {
 public:
  struct Member {
    // Laid out by `flatten_over`. Its data moves into the unit's buffer.
    at::Tensor shard;
    // Where the gathered leaf is distributed, and how. Null for a plain leaf.
    const DeviceMesh* compute_mesh = nullptr;
    LayoutRef compute_layout;
    // The parts of that mesh that the engine sums over.
    Parts data_parts;
  };

  // `shard_part` and `replica_parts` are those of `mesh`.
  Unit(const std::vector<Member>& members, const DeviceMesh& mesh, const AxisPart& shard_part,
       const Parts& replica_parts, const UnitOptions& options, std::shared_ptr<BufferPool> pool);

  const UnitOptions& options() const { return options_; }
  size_t size() const { return parameters_.size(); }
  bool is_shared() const { return shards_.size() > 1; }
  bool is_trained() const;

  // Returns views of the gathered buffer. The caller makes leaves of them, and hands those back.
  std::vector<at::Tensor> gathered_views() const;
  // Takes those leaves. `on_gradient` is called after each gradient has been added to the whole.
  void bind(const std::vector<at::Tensor>& leaves, const std::function<void()>& on_gradient);
  // Follows what the user may have done to the shards since the last pass: frozen, written,
  // replaced.
  void catch_up();
  // False if a shard has been given another dtype or shape.
  bool is_intact() const;
  // Puts the gathered leaves into their modules, or the shards back.
  void show_gathered(bool shows);
  // Drops writes to the gathered leaves, and returns a leaf that had one, if any. The leaves must
  // be in their modules, and are then gathered anew.
  at::Tensor drop_writes();
  // Copies what the user has written to the gathered leaves into the shards. It drops values of
  // another dtype or shape, and all writes if the shards have changed since they were gathered.
  enum class Writes : uint8_t { kKept, kOfAnotherKind, kToStaleCopy };
  // With `are_alike`, all ranks have written the same, and need not gather again.
  Writes keep_writes(bool are_alike);
  // Whether the leaves are distributed over the engine's mesh, so that ranks which run one program
  // write the same to them, and no write has been lost to a later gather.
  bool may_keep_writes_of_module() const { return has_distributed_leaves_ && !has_lost_write_; }
  // Whether the tensor would lose its data when the unit is released.
  bool holds_memory_of(const at::Tensor& tensor) const;
  void add_accumulators_to(std::vector<const torch::autograd::Node*>& nodes) const;

  // Gathering. Every member of the group must start it together.
  bool needs_gather() const { return !is_current_; }
  // For a unit whose shard another member has changed.
  void mark_stale() { is_current_ = false; }
  // With `may_round`, the weights in `float8_parameters` travel in 8 bits and arrive rounded.
  void start_gather(bool may_round = false);
  // Has a unit that arrived rounded be gathered again before it is next used.
  void forget_rounded_gather() { is_current_ = is_current_ && !is_rounded_; }
  void finish_gather();
  void release();

  // Reducing. What a rank has not received counts as zero, so a reduction may start at any time.
  bool has_whole_gradient() const { return has_whole_gradient_; }
  bool has_unreduced_gradient() const { return has_whole_gradient_ || set_aside_.defined(); }
  void start_reduce();
  void finish_reduce();
  void scale_gradients(GradientFactor& factor);
  // Keeps the whole gradient of earlier steps out of reach of `scale_gradients` and
  // `drop_gradients`.
  void set_gradient_aside();
  void take_gradient_back();
  void drop_gradients();

  // Writes a flag for each parameter: whether this rank has had a gradient for it.
  void write_usage(std::span<uint8_t> flags) const;
  void add_used_shards_to(std::vector<at::Tensor>& shards) const;
  // Sums the reduced shards over the replicas of the group, and then adds them to `.grad`. What is
  // reduced after a sum has started needs another.
  bool has_replicas() const { return replicas_.size() > 1; }
  bool has_replica_sum() const { return summing_ || summed_.defined(); }
  bool has_unsummed_gradient() const { return reduced_.defined(); }
  void start_replica_sum();
  void deliver(std::span<const uint8_t> is_used, double by);

  // Does the work of `show_gathered` in the modules.
  std::function<void(bool gathered)> swap;
  // As set_requires_gradient_sync and set_gradient_divide_factor have it.
  bool synchronises = true;
  double divisor = 1;
  // Whether the gathered buffer keeps its memory when the unit is released.
  bool keeps_memory = false;
  // May write to this rank's flat gradient, before `.grad` gets it.
  std::function<void(const at::Tensor&)> on_reduced;
  // Where they are set, these run in place of the groups' collectives, and block. They get the
  // group's ranks and each one's piece of a flat buffer, or for the replicas' sum this rank's
  // alone. The result goes into the pieces.
  using Collective = std::function<void(const std::vector<int>&, const std::vector<at::Tensor>&)>;
  Collective custom_gather;
  Collective custom_scatter_sum;
  Collective custom_sum;
  // The type that FP8 products round weights to, and for each parameter whether only they read it.
  std::optional<at::ScalarType> float8_type;
  std::vector<bool> float8_parameters;

 private:
  struct Parameter {
    Member member;
    LayoutRef layout;
    // Its elements in the gathered buffer, and those of its shard in this rank's piece.
    Range whole;
    Range own;
    at::Tensor own_view;
    at::Tensor gathered_view;
    at::Tensor leaf;
    // Autograd holds the node only weakly, and our hook lives in it.
    decltype(torch::autograd::impl::grad_accumulator(leaf)) accumulator;
    uint64_t stamp = 0;
    std::unique_ptr<WriteWatch> leaf_writes;
    std::unique_ptr<WriteWatch> shard_writes;
    // Its whole gradient, for as long as that need not be in the flat buffer.
    at::Tensor loose_gradient;
    bool is_in_whole = false;
    bool is_used = false;
    bool was_used = false;
  };

  void lay_out(const std::vector<Member>& members, const DeviceMesh& mesh,
               const AxisPart& shard_part);
  bool is_intact(const Parameter& parameter) const;
  static bool has_shard_changed(const Parameter& parameter);
  void adopt(Parameter& parameter);
  void make_gathered_views();
  bool can_round_gather() const;
  Wait start_float8_gather(at::ScalarType rounded_type);
  static at::Tensor take_assigned_data(Parameter& parameter);
  void move_to_new_buffer();
  void adopt_assigned_shards();
  void watch_leaf(size_t index);
  void receive(size_t index, const at::Tensor& gradient);
  bool keeps_gradients_loose() const;
  void keep_loose(Parameter& parameter, const at::Tensor& gradient, bool is_spare) const;
  void add_to_whole(Parameter& parameter, const at::Tensor& gradient);
  void complete_whole_gradient();
  void start_loose_reduce();
  void start_flat_reduce();
  void finish_replica_sum();
  at::Tensor own_piece_of(const at::Tensor& buffer) const;
  std::vector<at::Tensor> pieces_of(const at::Tensor& buffer) const;
  at::ScalarType reduced_type() const;
  at::Tensor new_reduced_gradient() const;
  void start_download(const at::Tensor& total);
  void finish_download();

  UnitOptions options_;
  std::shared_ptr<BufferPool> pool_;
  const Group& shards_;
  const Group& replicas_;
  std::vector<Parameter> parameters_;
  // By member of `shards_`. The last may reach into the padding.
  std::vector<Range> pieces_;
  std::function<void()> on_gradient_;
  // Hooks can outlive the unit.
  std::shared_ptr<Unit*> self_ = std::make_shared<Unit*>(this);

  at::Tensor shard_;
  at::Tensor gathered_;
  bool is_current_ = false;
  bool is_rounded_ = false;
  bool has_distributed_leaves_;
  bool has_lost_write_ = false;
  Wait gathering_;

  at::Tensor whole_gradient_;
  bool has_whole_gradient_ = false;
  at::Tensor set_aside_;
  at::Tensor scratch_;
  Wait reducing_;
  at::Tensor reduced_;
  // An offloaded share of `reduced_`, on its way to the host.
  at::Tensor downloaded_;
  HostCopy download_;
  Wait summing_;
  at::Tensor summed_;
};

}  // namespace shardwright
