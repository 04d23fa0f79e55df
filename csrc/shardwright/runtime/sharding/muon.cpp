#include "shardwright/runtime/sharding/muon.h"

#include <ATen/Functions.h>

#include <numeric>

#include "shardwright/core/sharding/flat.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

// X becomes aX + (bA + cA^2)X with A = XX', which drives its singular values toward one.
at::Tensor orthogonalised(const at::Tensor& matrix, const NewtonSchulz& iteration) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalised(matrix.t(), iteration).t();
  const auto [a, b, c] = iteration.coefficients;
  at::Tensor result = matrix.div(matrix.norm().clamp_min(iteration.epsilon));
  for (int step = 0; step < iteration.steps; ++step) {
    const at::Tensor square = result.mm(result.t());
    result = at::addmm(result, at::addmm(square, square, square, b, c), result, a);
  }
  return result;
}

// The matrices of one mesh, in rounds that give each rank one at most: (matrix, index of its rank).
std::vector<std::vector<std::pair<size_t, int>>> rounds_for(const std::vector<size_t>& matrices,
                                                            const std::vector<at::Tensor>& like,
                                                            int rank_count) {
  std::vector<double> costs;
  costs.reserve(matrices.size());
  for (const size_t index : matrices) {
    costs.push_back(static_cast<double>(like[index].numel()) *
                    static_cast<double>(std::ranges::min(like[index].sizes())));
  }
  const std::vector<int> owners = deal_out_jobs(costs, rank_count);
  std::vector<size_t> largest_first(matrices.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(), [&](size_t job) { return costs[job]; });
  std::vector<std::vector<std::pair<size_t, int>>> rounds;
  std::vector<size_t> taken(rank_count);
  for (const size_t job : largest_first) {
    const size_t round = taken[owners[job]]++;
    if (round == rounds.size()) rounds.emplace_back();
    rounds[round].emplace_back(matrices[job], owners[job]);
  }
  return rounds;
}

}  // namespace

int64_t orthogonalise_each(const std::vector<at::Tensor>& like, const NewtonSchulz& iteration,
                           const std::function<at::Tensor(size_t)>& make,
                           const std::function<void(size_t, const at::Tensor&)>& use) {
  const PurposeScope purpose({"Muon"});
  int64_t own_count = 0;
  // In the order of their first matrices, which is the same on every rank.
  std::vector<std::pair<const DeviceMesh*, std::vector<size_t>>> by_mesh;
  for (size_t index = 0; index < like.size(); ++index) {
    const DistributedImpl* impl = distributed_impl(like[index]);
    if (impl == nullptr) {
      use(index, orthogonalised(make(index).to(at::kBFloat16), iteration));
      ++own_count;
      continue;
    }
    auto entry =
        std::ranges::find(by_mesh, &impl->mesh(), [](const auto& known) { return known.first; });
    if (entry == by_mesh.end()) entry = by_mesh.insert(entry, {&impl->mesh(), {}});
    entry->second.push_back(index);
  }
  for (const auto& [mesh, matrices] : by_mesh) {
    for (const auto& round : rounds_for(matrices, like, mesh->grid().size())) {
      std::vector<at::Tensor> held;
      held.reserve(round.size());
      for (const auto& [index, owner] : round) {
        held.push_back(redistribute(make(index).to(at::kBFloat16), *mesh,
                                    held_by_one(like[index].sizes().vec(), *mesh, owner)));
      }
      for (const at::Tensor& matrix : held) {
        const at::Tensor& local = expect_distributed(matrix).local();
        if (local.numel() == 0 || local.is_meta()) continue;
        local.copy_(orthogonalised(local, iteration));
        ++own_count;
      }
      for (size_t place = 0; place < round.size(); ++place) {
        const size_t index = round[place].first;
        use(index, redistribute(held[place], *mesh, layout_of(like[index])->with_pending({})));
      }
    }
  }
  return own_count;
}

}  // namespace shardwright
