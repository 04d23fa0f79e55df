#pragma once

#include "shardwright/core/graph/graph.h"
#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {

// Records the operators that this thread runs on tracing tensors, for as long as it lives.
//
// A tracing tensor is a distributed tensor on a mesh of this rank alone. A parameter's needs no
// data, while token ids and masks keep theirs, so a model's branches on them still work.
class Capture {
 public:
  explicit Capture(const DeviceMesh& own_mesh);
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  static Capture* current();

  enum class Role : uint8_t { kParameter, kBatch, kOther };
  // Parameters must come first: they are numbered from 0 in the graph.
  at::Tensor tracing_tensor(const at::Tensor& tensor, Role role, bool keep_data);

  // Adds the call to the graph, and runs it.
  void record(Invocation& call, void (*run)(Invocation&));

  // Adds what has been done as one operator, though PyTorch knows of none.
  void add(Graph::Node node, const std::vector<at::Tensor>& operands, const at::Tensor& result);
  void add(Graph::Node node, const std::vector<at::Tensor>& operands,
           const std::vector<at::Tensor>& results);

  // The value that a tensor has now, or -1 for a plain one.
  int known_value_of(const at::Tensor& tensor) const;
  const Graph& graph() const { return graph_; }

 private:
  int value_of(const at::Tensor& tensor);

  const DeviceMesh& mesh_;
  Capture* previous_;
  Graph graph_;
  // A weak reference frees the data, yet keeps the address from being reused.
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::map<const c10::TensorImpl*, int> values_;
  std::vector<WeakTensor> seen_;
};

}  // namespace shardwright
