#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>

namespace shardwright {

struct NewtonSchulz {
  std::array<double, 3> coefficients{};
  int steps = 0;
  double epsilon = 0;
};

// Runs Muon's orthogonalisation, in bf16. Each distributed matrix is worked on by one rank of its
// mesh, and comes back in its own layout. Ranks work side by side, on one matrix each at a time.
//
// `make(i)` gives the matrix that lies as `like[i]`, and `use(i, result)` takes it back, so that no
// more than a few exist at once. Returns how many this rank has worked on.
int64_t orthogonalise_each(const std::vector<at::Tensor>& like, const NewtonSchulz& iteration,
                           const std::function<at::Tensor(size_t)>& make,
                           const std::function<void(size_t, const at::Tensor&)>& use);

}  // namespace shardwright
