#pragma once

#include "shardwright/runtime/tensor/impl.h"
#include "shardwright/runtime/tensor/move.h"

namespace shardwright {

// The state of one local storage, shared by the distributed tensors that view it.
//
// It remembers a pending sum once it has been reduced, so that further readers need no collective.
// It also ties a *cut view* to its base: `x[1:3]` of a tensor split by rows is a view of a gathered
// copy. Writes to the copy are sent back, and it is gathered again after the base has been written.
class AliasGroup {
 public:
  // The tensor that a cut view was taken of, and the copy that it really views.
  struct Cut {
    at::Tensor base_local;
    std::shared_ptr<AliasGroup> base_alias_group;
    at::Tensor copy;
    MoveRef to_copy;
    MoveRef to_base;
  };

  // `byte_count` is that of a tensor that covers the storage, or -1 if there is none.
  AliasGroup(c10::VariableVersion version, int64_t byte_count)
      : version_(std::move(version)), byte_count_(byte_count) {}
  explicit AliasGroup(Cut cut);

  // Shards that are handed to the user share this counter, which is how we learn of their writes.
  const c10::VariableVersion& version() const { return version_; }

  void before_read() {
    if (cut_) refresh_copy();
  }
  void after_write();
  // Changes with every write.
  uint64_t stamp() const { return writes_ + (version_.enabled() ? version_.current_version() : 0); }
  bool is_cut() const { return cut_ != nullptr; }

  bool is_covered_by(const DistributedImpl& member) const;

  // A member's shard with nothing pending, or an undefined tensor if that is not known.
  at::Tensor remembered_reduction(const at::Tensor& local) const;
  at::Tensor reduce_and_remember(const DistributedImpl& member, const Move& move);

 private:
  void refresh_copy();

  c10::VariableVersion version_;
  int64_t byte_count_;
  uint64_t writes_ = 0;

  at::Tensor reduced_;
  int64_t reduced_offset_ = 0;
  uint64_t reduced_stamp_ = 0;

  std::unique_ptr<Cut> cut_;
  uint64_t base_stamp_ = 0;
};

// What becomes of a pending sum that a read reduces. Remembering it takes memory, and a copy if the
// reader wants the result for itself.
enum class Reduced : uint8_t { kRemember, kForget };

// The shard of `tensor` under `move.to()`, for reading. A plain tensor counts as replicated.
at::Tensor read_shard(const at::Tensor& tensor, const Move& move,
                      Reduced reduced = Reduced::kRemember);
at::Tensor read_shard(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                      Reduced reduced = Reduced::kRemember);

// The same in contiguous memory that nothing else holds.
at::Tensor copy_shard(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                      Reduced reduced = Reduced::kRemember);

// Stores `shard`, which is laid out as `move_back.from()`, into the tensor.
void write_shard(const at::Tensor& tensor, const at::Tensor& shard, const Move& move_back);

}  // namespace shardwright
