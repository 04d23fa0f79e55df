#include "graphs.h"

#include <functional>

#include "shardwright/core/rules/table.h"

namespace shardwright::testing {
namespace {

class LlamaBuilder {
 public:
  explicit LlamaBuilder(const LlamaSize& size) : size_(size), width_(size.heads * kHeadWidth) {}

  std::pair<Graph, ModuleCalls> build() && {
    const int64_t keys = size_.key_heads * kHeadWidth;
    const int64_t wide = width_ * 7 / 2;
    for (int64_t block = 0; block < size_.block_count; ++block) {
      for (const Shape& shape : std::vector<Shape>{{width_},
                                                   {width_, width_},
                                                   {width_, keys},
                                                   {width_, keys},
                                                   {width_, width_},
                                                   {width_},
                                                   {width_, wide},
                                                   {width_, wide},
                                                   {wide, width_}}) {
        add_input(graph_, shape, true);
      }
    }
    // It stands for the embedding, from which a block's input has its gradient.
    const int offset = add_input(graph_, {width_}, true);
    const int input = add_input(graph_, {kRows, size_.tokens, width_}, false);
    call("", input, [&] {
      int hidden = call("embed", input, [&] { return node("add", {input, offset}); });
      for (int64_t index = 0; index < size_.block_count; ++index)
        hidden = block("layers." + std::to_string(index), hidden);
      return node("sum", {hidden});
    });
    return {std::move(graph_), std::move(calls_)};
  }

 private:
  static constexpr int64_t kRows = 3;
  static constexpr int64_t kHeadWidth = 128;

  int node(const char* name, const std::vector<int>& operands,
           std::vector<Argument> arguments = {}) {
    return add_node(graph_, name, operands, std::move(arguments));
  }

  int view(int value, const Shape& shape) { return node("view", {value}, {{"size", shape}}); }
  int turned(int value) { return node("transpose", {value}, {{"dim0", 1}, {"dim1", 2}}); }

  int call(const std::string& path, int input, const std::function<int()>& run) {
    const size_t index = calls_.size();
    calls_.push_back({path,
                      running_,
                      {std::ssize(graph_.nodes), 0},
                      {input},
                      {},
                      true,
                      running_ == 0 && path != "embed"});
    running_ = static_cast<int>(index);
    const int output = run();
    running_ = calls_[index].parent;
    calls_[index].nodes.end = std::ssize(graph_.nodes);
    calls_[index].outputs = {output};
    return output;
  }

  int linear(const std::string& path, int input) {
    return call(path, input, [&] {
      const int flat = node("mm", {view(input, {kRows * size_.tokens, -1}), next_parameter_++});
      return view(flat, {kRows, size_.tokens, -1});
    });
  }

  int norm(const std::string& path, int input) {
    return call(path, input, [&] {
      const int mean = node("mean", {node("pow", {input})}, {{"dim", Shape{-1}}, {"keepdim", 1}});
      return node("mul", {next_parameter_++, node("mul", {input, node("rsqrt", {mean})})});
    });
  }

  int attention(const std::string& path, int input) {
    std::vector<int> heads;
    for (const char* name : {".q", ".k", ".v"})
      heads.push_back(
          turned(view(linear(path + name, input), {kRows, size_.tokens, -1, kHeadWidth})));
    const int mixed =
        node("scaled_dot_product_attention", heads, {{"is_causal", 1}, {"enable_gqa", 1}});
    return linear(path + ".o", view(turned(mixed), {kRows, size_.tokens, -1}));
  }

  int block(const std::string& path, int input) {
    return call(path, input, [&] {
      const int middle = node("add", {input, attention(path, norm(path + ".norm1", input))});
      const int normed = norm(path + ".norm2", middle);
      const int gate = node("silu", {linear(path + ".gate", normed)});
      const int up = linear(path + ".up", normed);
      return node("add", {middle, linear(path + ".down", node("mul", {gate, up}))});
    });
  }

  LlamaSize size_;
  int64_t width_;
  Graph graph_;
  ModuleCalls calls_;
  int running_ = -1;
  int next_parameter_ = 0;
};

}  // namespace

int add_input(Graph& graph, const Shape& shape, bool is_parameter) {
  graph.values.push_back(
      {{shape, NumberKind::kFloating, 2}, is_parameter, !is_parameter, is_parameter});
  return static_cast<int>(graph.values.size()) - 1;
}

int add_node(Graph& graph, const char* name, const std::vector<int>& operands,
             std::vector<Argument> arguments) {
  Call call{std::move(arguments), {}};
  for (const int value : operands) call.operands.push_back(graph.values[value].type);
  const Rule* rule = nullptr;
  for (const char* overload : {"", "Tensor", "int"})
    rule = rule != nullptr ? rule : rule_table().find(name, overload);
  if (rule == nullptr) rule = &pointwise_rule();
  const Signature signature = required(signature_of(*rule, call));
  const int result = static_cast<int>(graph.values.size());
  graph.values.push_back(
      {{signature.shape_of(signature.results[0].dims), NumberKind::kFloating, 2}});
  const bool is_view = std::string(name) == "view" || std::string(name) == "transpose";
  graph.nodes.push_back({name, call, signature, operands, {result}, is_view});
  return result;
}

std::pair<Graph, ModuleCalls> llama_blocks(const LlamaSize& size) {
  return LlamaBuilder(size).build();
}

Cluster gpu_cluster() {
  return {{80e9, 20e12, 300e12, 5e12, 3e6, 0.7, 128, 1.7e12, 2e7, 3e12, 3e-6, 2e10},
          {{{8, {8e-6, 230e9}}, {.link = {15e-6, 23e9}}}},
          {6e-6, 1e-6, 2e-5, 1e-5, 2e-4, 5e-4, 9, 0.8}};
}

}  // namespace shardwright::testing
