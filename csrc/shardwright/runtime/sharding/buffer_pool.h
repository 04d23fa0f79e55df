#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace shardwright {

// Lends memory to flat buffers that are filled, used and emptied again and again. A buffer keeps
// its storage object throughout, so the views that autograd has saved come back to life with it.
class BufferPool {
 public:
  // Makes a flat tensor without memory.
  static at::Tensor make_hollow(int64_t count, const at::TensorOptions& options);
  static bool is_hollow(const at::Tensor& buffer);

  // Gives a hollow buffer memory, with arbitrary content.
  void fill(const at::Tensor& buffer);
  void empty(const at::Tensor& buffer);
  // Fills a hollow buffer with the memory, and so the content, of a tensor that is about to die.
  // Returns false, and does nothing, unless that memory is just what the buffer needs.
  static bool take_over(const at::Tensor& buffer, const at::Tensor& donor);

  // Hands free host memory back to the system, where that keeps the peak down.
  void note_reduction_of(const at::Tensor& whole_gradient);
  void end_pass() { large_reduction_count_ = 0; }

 private:
  int large_reduction_count_ = 0;
  struct Spare {
    at::DataPtr memory;
    size_t bytes = 0;
  };

  std::vector<Spare> spares_;
};

}  // namespace shardwright
