#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

// Notices the writes to a tensor, plain or distributed, without reading its elements.
//
// PyTorch counts only those that go through the tensor and its views. It gives `.data` a counter
// that nobody else holds, and knows nothing of a NumPy array. So Python reports both kinds of alias
// when it makes them.
class WriteWatch {
 public:
  explicit WriteWatch(at::Tensor tensor);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

  // Says whether new aliases of the tensor's memory are watched too. At first they are not.
  void follow_aliases(bool follows);
  // Returns whether the tensor has been written to since the last `reset`.
  bool is_written();
  // Returns the same, and counts anew from here.
  bool reset();
  // Takes a last look at what arrays have written, before the memory is put to another use.
  void forget_arrays();

  // Counts the writes through `alias`, which has been taken as some tensor's `.data`.
  static void note_data(const at::Tensor& alias);
  // Copies each watched tensor that shares this one's memory, because only a comparison shows what
  // an array writes.
  static void note_array(const at::Tensor& tensor);

 private:
  static std::vector<WriteWatch*> watching(const at::Tensor& alias);
  uint64_t count() const;
  void compare_with_copy();

  at::Tensor tensor_;
  // The counters of the aliases that are alive, and the writes of arrays and of earlier aliases.
  std::vector<c10::VariableVersion> alias_versions_;
  uint64_t other_writes_ = 0;
  at::Tensor copy_;
  uint64_t last_count_ = 0;
  // An assignment to `.data` changes these.
  c10::Storage last_storage_;
  int64_t last_offset_ = 0;
};

}  // namespace shardwright
