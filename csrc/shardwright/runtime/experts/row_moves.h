#pragma once

#include "shardwright/runtime/comm/group.h"

// Differentiable moves of a matrix's rows, within a rank and between ranks.

namespace shardwright {

// `rows[order]` for a permutation, whose gradient needs neither zeros nor additions.
at::Tensor permuted_rows(const at::Tensor& rows, const at::Tensor& order);
// Undoes that.
at::Tensor restored_rows(const at::Tensor& rows, const at::Tensor& order);
// Repeats each row `count` times, and permutes those copies.
at::Tensor repeated_rows(const at::Tensor& rows, int64_t count, const at::Tensor& order);

// One round of an all-to-all of rows.
struct RowExchange {
  const Group* group = nullptr;
  // By position: the rank, and the rows that go to it and come from it.
  std::vector<int> ranks;
  Shape sent;
  Shape received;
  int own = 0;
  // The all-to-all is recorded once, by the round that has its size in rows here.
  std::optional<int64_t> recorded_rows;

  RowExchange reversed() const { return {group, ranks, received, sent, own, recorded_rows}; }
};

// Starts the exchange, and returns the function that waits for its rows. The backward pass starts
// where that was called and ends here, so what runs between the two hides both directions.
std::function<at::Tensor()> start_row_exchange(const at::Tensor& rows, RowExchange exchange);

}  // namespace shardwright
