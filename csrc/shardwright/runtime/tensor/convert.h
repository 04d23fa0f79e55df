#pragma once

#include "shardwright/core/layout/placement.h"
#include "shardwright/runtime/tensor/impl.h"

// Differentiable ways into, out of and between layouts.

namespace shardwright {

// The layout in which the rank at `index` of the mesh holds everything. `shape` has a dimension.
LayoutRef held_by_one(const Shape& shape, const DeviceMesh& mesh, int index);

// Splits a plain tensor. The result is a new leaf. Every rank takes its shard from the tensor of
// the rank at `source_index` of the mesh, or from its own if there is none.
at::Tensor distribute(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                      std::optional<int> source_index);

// Next to a product, a large gather returns at once, and the product takes its rows as they come.
enum class Neighbour : uint8_t { kUnknown, kProduct };

at::Tensor redistribute(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                        Neighbour neighbour = Neighbour::kUnknown);

// Shares memory with `local` if its memory order is that of `strides`. Along `working`, ranks
// hold the same shard but do different work with its gradient.
at::Tensor from_local(const at::Tensor& local, const DeviceMesh& mesh, const LayoutRef& layout,
                      at::OptionalIntArrayRef strides = std::nullopt, const Parts& working = {});

// Asks every rank of the mesh for the shape of its shard.
LayoutRef layout_of_shards(const at::Tensor& local, const DeviceMesh& mesh,
                           const Placements& placements);

// This rank's shard under `layout`. Its gradient is taken to lie as `gradient_layout` says; by
// default that is `layout` with nothing pending.
at::Tensor to_local(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                    const LayoutRef& gradient_layout = nullptr);

}  // namespace shardwright
