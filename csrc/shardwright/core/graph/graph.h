#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/rules/signature.h"

namespace shardwright {

// What a scan does within, on whole tensors, since the graph has one node for all its operators.
struct InnerWork {
  struct Pass {
    double operator_count = 0;
    double launch_count = 0;
    double bytes = 0;
    double flops = 0;
  };

  Pass forward;
  Pass backward;
  // Of its products.
  int element_size = 4;
  // Besides its operands and results.
  double kept_bytes = 0;
  double scratch_bytes = 0;
};

// One forward pass, as the rule table sees it.
struct Graph {
  struct Value {
    OperandType type;
    bool is_parameter = false;
    // An input whose first dimension counts samples.
    bool is_batch = false;
    bool is_trained = false;
    // Whether it is a parameter whose products run in FP8.
    bool is_float8 = false;
  };
  struct Node {
    std::string name;
    Call call;
    // Nothing for an operator that runs on whole tensors.
    std::optional<Signature> signature;
    // Indices into `values`. A result that the operator left undefined is -1.
    std::vector<int> operands;
    std::vector<int> results;
    bool is_view = false;
    // Whether shapes alone do not say what it returns, as for `item` and `nonzero`.
    bool needs_data = false;
    bool is_random = false;
    std::shared_ptr<const InnerWork> inner_work;

    // "add" for aten::add_.Tensor.
    std::string_view operator_name() const;
  };

  // The parameters come first.
  std::vector<Value> values;
  // In the order in which they ran.
  std::vector<Node> nodes;

  int parameter_count() const;
  // Those that only layers of experts read, as their own weights.
  std::vector<int> expert_parameters() const;
  // Of the batch that it was captured on.
  int64_t row_count() const;
};

struct ModuleCall {
  std::string path;
  // The call that made this one. The model's own call is the first, and has -1.
  int parent = -1;
  Range nodes;
  // The graph's values for the tensors among its arguments and in its result, or -1 for plain ones.
  std::vector<int> inputs;
  std::vector<int> outputs;
  // Whether it, or a module in it, has parameters or stored buffers. Only those are pieces.
  bool has_state = false;
  // Whether it is one of the model's repeated layers.
  bool is_block = false;
  // Whether the model itself recomputes it.
  bool is_checkpointed = false;
};
// In the order in which they began.
using ModuleCalls = std::vector<ModuleCall>;

// Has the operators in `nodes` read `value` in another layout, as `redistribute` at the edge of a
// module does.
struct Constraint {
  int value = 0;
  Range nodes;
  LayoutRef layout;
  // The call at whose edge it stands, and which of its inputs or outputs it is. Those that the
  // user's own code carries out have -1.
  int call = -1;
  bool is_output = false;
  int index = 0;

  bool operator==(const Constraint&) const = default;
};

// All that decides how one replica's operators are split. Dispatch does the rest.
struct TensorPlan {
  // It has the axes ("dp", "tp"), and one replica.
  Mesh mesh;
  std::vector<LayoutRef> parameters;
  std::vector<Constraint> constraints;

  AxisPart axis() const { return mesh.whole_axis(1); }
  bool operator==(const TensorPlan&) const = default;
};

TensorPlan unsplit_plan(const Graph& graph, int rank_count);

}  // namespace shardwright
