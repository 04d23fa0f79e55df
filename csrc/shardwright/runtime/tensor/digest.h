#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace shardwright {

// Whether a plain tensor's elements lie in its own memory, as a sparse or a meta tensor's do not.
bool has_readable_elements(const at::Tensor& plain);

// Hashes the elements of plain tensors in row-major order, each on the device that holds it.
//
// Every word of 8 bytes is mixed with its position, and the results are added. So a device needs
// only element-wise operators and a sum, and gets the same number as the host.
class ElementDigest {
 public:
  // Digests with different seeds have nothing to do with each other.
  explicit ElementDigest(uint64_t seed = 0) : position_(seed) {}

  void add(const at::Tensor& plain);

  // The digest is the wrapping sum of these two. The second is one int64, or undefined.
  uint64_t on_host() const { return on_host_; }
  at::Tensor on_device();

 private:
  void launch();

  uint64_t position_;
  uint64_t on_host_ = 0;
  at::Tensor on_device_;
  // The words before `position_` that have not been launched. Small tensors share their kernels.
  std::vector<at::Tensor> waiting_;
  int64_t waiting_count_ = 0;
};

}  // namespace shardwright
