#pragma once

#include "shardwright/runtime/tensor/move.h"
#include "shardwright/runtime/tensor/pending_shard.h"

// Gathers and reduce-scatters of a matrix's rows that go a piece at a time, so that a product can
// work on one piece while the next travels. In round k a rank sends to the member k places on.

namespace shardwright {

// A whole tensor as (outer, extent, inner), of which each member of a group has a run of the
// extent.
struct RowPieces {
  // Gives nothing unless the move is just such a gather or sum, and large enough to gain.
  static std::optional<RowPieces> of(const Move& move, const DeviceMesh& mesh,
                                     int64_t element_size);
  // The least that a member's piece must have, in bytes. All ranks must agree on it.
  static std::atomic<int64_t> least_bytes;

  int64_t member_at(int64_t distance) const {
    return (group->own_index() + group->size() + distance) % group->size();
  }
  // A member's rows of a contiguous tensor that has the whole's rows, as (outer, run, columns).
  at::Tensor rows_of(const at::Tensor& matrix, int64_t columns, int64_t member) const;

  const Group* group = nullptr;
  int64_t outer = 1;
  int64_t extent = 0;
  // The rows of the matrix for each index of the extent.
  int64_t inner = 1;
  std::vector<Range> runs;
};

// A whole tensor whose rows are still arriving.
class PendingGather final : public PendingShard {
 public:
  PendingGather(RowPieces pieces, const at::Tensor& shard, const Shape& shape);
  ~PendingGather() override;
  PendingGather(const PendingGather&) = delete;
  PendingGather& operator=(const PendingGather&) = delete;

  const RowPieces& pieces() const { return pieces_; }
  const at::Tensor& whole() const { return whole_; }

  // Calls `use` with each member and its rows, as soon as they are there.
  void consume(const std::function<void(int64_t member, const at::Tensor& rows)>& use);
  void complete() override;

 private:
  RowPieces pieces_;
  at::Tensor whole_;
  // By round. The first is this rank's own.
  std::vector<at::Tensor> parts_;
  std::vector<Wait> waits_;
};

// While it lives, it requests the next product of this thread to be reduce-scattered as it is made.
class PendingReduceScatter {
 public:
  // `move` is from the layout that the product is expected to have.
  PendingReduceScatter(MoveRef move, RowPieces pieces);
  ~PendingReduceScatter();
  PendingReduceScatter(const PendingReduceScatter&) = delete;
  PendingReduceScatter& operator=(const PendingReduceScatter&) = delete;

  // The one that no product has served yet, if any.
  static PendingReduceScatter* open();
  // This rank's shard under `move`, if that has been sent for just this pending shard.
  static at::Tensor take(const Move& move, const at::Tensor& shard);

  const Move& move() const { return *move_; }
  const RowPieces& pieces() const { return pieces_; }
  // Calls `fill` with each member's rows of `product`, and sends them off at once.
  void produce(const at::Tensor& product,
               const std::function<void(int64_t member, const at::Tensor& rows)>& fill);

 private:
  MoveRef move_;
  RowPieces pieces_;
  PendingReduceScatter* outer_;
  at::Tensor product_;
  // By member, its term of this rank's rows.
  at::Tensor terms_;
  std::vector<Wait> waits_;
};

}  // namespace shardwright
