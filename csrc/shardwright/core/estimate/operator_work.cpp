#include "shardwright/core/estimate/operator_work.h"

#include <algorithm>

namespace shardwright {
namespace {

class OperatorWork {
 public:
  OperatorWork(const Shards& shards, int index, const std::vector<LayoutRef>& operands,
               const std::vector<LayoutRef>& results)
      : shards_(shards),
        usage_(shards.usage()),
        node_(usage_.graph.nodes[index]),
        own_(usage_.nodes[index]),
        operands_(operands),
        results_(results) {
    for (size_t operand = 0; operand < operands.size(); ++operand) read_ += operand_bytes(operand);
    for (size_t result = 0; result < results.size(); ++result) {
      if (results[result]) written_ += traffic(node_.results[result], *results[result]);
    }
  }

  std::vector<Kernel> list() && {
    using enum Derivative::Family;
    const bool has_result = !results_.empty() && results_[0];
    switch (has_result ? own_.derivative.family : kStream) {
      case kProduct:
        add_product(operands_.size() - 2, static_cast<double>(operand_shape(-2).back()));
        break;
      case kConvolution:
        add_product(0, count_of(operand_shape(1)) /
                           static_cast<double>(std::max<int64_t>(operand_shape(1)[0], 1)));
        break;
      case kAttention:
        add_attention();
        break;
      case kExperts:
        add_experts();
        break;
      case kScan:
        add_scan();
        break;
      case kLookup:
        // It reads only the rows that it returns, but its gradient is dense.
        add_stream(Work::kForward, written_ * 2, 1);
        if (own_.has_gradient) add_stream(Work::kInputGradient, written_ * 3 + read_, 2);
        break;
      case kLoss:
        add_stream(Work::kForward, read_ * 3, 2);
        if (own_.has_gradient) add_stream(Work::kInputGradient, read_ * 5, 3);
        break;
      default:
        add_elementwise();
    }
    return std::move(kernels_);
  }

 private:
  static double count_of(const Shape& shape) { return static_cast<double>(element_count(shape)); }

  // A negative index counts from the end.
  Shape operand_shape(int operand) const {
    return shards_.shape(*operands_[operand < 0 ? operands_.size() + operand : operand]);
  }

  Amount traffic(int value, const Layout& layout) const {
    return usage_.storage_of(value).is_virtual ? Amount{} : shards_.bytes(value, layout);
  }

  Amount operand_bytes(size_t operand) const {
    if (node_.signature && !node_.signature->operands[operand].is_read) return {};
    return traffic(node_.operands[operand], *operands_[operand]);
  }

  bool wants_gradient(size_t operand) const {
    return own_.has_gradient && usage_.values[node_.operands[operand]].has_gradient;
  }

  void add_stream(Work pass, const Amount& bytes, int launches) {
    const double operators = own_.is_fused ? 0 : std::max(launches, 1);
    kernels_.push_back(
        {Kernel::Kind::kStream, pass, operators, own_.is_fused ? 0.0 : launches, bytes});
  }

  void add_elementwise() {
    const bool is_view = own_.derivative.family == Derivative::Family::kView;
    add_stream(Work::kForward, is_view ? Amount{} : read_ + written_, is_view ? 0 : 1);
    if (own_.derivative.is_repeated) add_stream(Work::kInputGradient, read_ + written_, 1);
    const bool reads_more = own_.derivative.keeps != Derivative::Keeps::kSelectors;
    for (size_t operand = 0; operand < operands_.size(); ++operand) {
      if (!wants_gradient(operand)) continue;
      const Amount own = operand_bytes(operand);
      // The gradient of a broadcast operand is made in full, and then summed.
      const bool is_summed = own.at(usage_.row_count) < written_.at(usage_.row_count) &&
                             node_.operator_name() != "cat";
      const int count = own_.derivative.kernel_count;
      Amount bytes = is_view ? own + written_ : written_ + (is_summed ? written_ : own);
      bytes = bytes * std::max(count - (is_view ? 1 : 0), std::min(count, 1));
      if (reads_more) bytes += is_summed ? written_ : own;
      add_stream(Work::kInputGradient, is_summed ? bytes + written_ : bytes,
                 count + (is_summed ? 1 : 0));
    }
  }

  // The factors are the operands `first` and `first + 1`. Each gradient is a product as large.
  void add_product(size_t first, double depth) {
    const int result = node_.results[0];
    const Amount elements = shards_.scaled(result, count_of(shards_.shape(*results_[0])));
    Kernel product{.kind = Kernel::Kind::kProduct,
                   .bytes = read_ + written_,
                   .flops = elements * (2 * depth),
                   .elements = elements,
                   .element_size = usage_.graph.values[result].type.element_size};
    const bool is_float8 = is_float8_weight(first + 1);
    const auto add_casts = [&](const Amount& activations, const Amount& weight) {
      if (is_float8) add_float8_casts(product.pass, activations, weight);
    };
    if (is_float8) product.element_size = 1;
    const Amount input = shards_.bytes(node_.operands[first], *operands_[first]);
    const Amount output = shards_.bytes(result, *results_[0]);
    kernels_.push_back(product);
    add_casts(input, operand_bytes(first + 1));
    for (size_t operand = 0; operand < operands_.size(); ++operand) {
      if (!wants_gradient(operand)) continue;
      if (operand != first && operand != first + 1) {
        add_stream(Work::kInputGradient, written_, 1);
        continue;
      }
      product.pass =
          own_.may_defer && operand > first ? Work::kWeightGradient : Work::kInputGradient;
      product.elements = shards_.scaled(node_.operands[operand],
                                        count_of(operand_shape(static_cast<int>(operand))));
      // With a transpose before it.
      product.operator_count = own_.is_fused ? 1 : 2;
      kernels_.push_back(product);
      if (operand == first) add_casts(output, operand_bytes(first + 1));
      if (operand != first && !usage_.software.shares_casts) add_casts(output + input, {});
    }
  }

  bool is_float8_weight(size_t operand) const {
    return usage_.graph.values[usage_.values[node_.operands[operand]].storage].is_float8;
  }

  // Compiled, a cast reads its 16-bit operand twice and writes bytes. Eager, torchao also writes
  // the absolute values, and three tensors in fp32.
  void add_float8_casts(Work pass, const Amount& activations, const Amount& weight) {
    const Software& software = usage_.software;
    const Amount bytes = software.shares_casts ? activations : activations + weight;
    const double launches = software.shares_casts ? 1 : software.fuses_operators ? 4 : 24;
    const double passes = software.shares_casts ? 2 : software.fuses_operators ? 2.5 : 16.5;
    kernels_.push_back({Kernel::Kind::kStream, pass, launches, launches, bytes * passes});
  }

  void add_scan() {
    const InnerWork& work = *node_.inner_work;
    const Amount share = share_of_scan(shards_, node_, *results_[0]);
    for (const Work pass : {Work::kForward, Work::kInputGradient}) {
      if (pass != Work::kForward && !own_.has_gradient) return;
      const InnerWork::Pass& own = pass == Work::kForward ? work.forward : work.backward;
      kernels_.push_back(
          {Kernel::Kind::kStream, pass, own.operator_count, own.launch_count, share * own.bytes});
      // Its products are as small as those of attention's blocks.
      kernels_.push_back({.kind = Kernel::Kind::kAttention,
                          .pass = pass,
                          .operator_count = 0,
                          .launch_count = 0,
                          .flops = share * own.flops,
                          .element_size = work.element_size});
    }
  }

  void add_attention() {
    const Shape query = operand_shape(0);
    const Shape value = operand_shape(2);
    if (query.size() < 2 || value.size() < 2 || query.back() == 0) return;
    const auto keys = static_cast<double>(value[value.size() - 2]);
    const double widths = 1 + static_cast<double>(value.back()) / static_cast<double>(query.back());
    Kernel attention{.kind = Kernel::Kind::kAttention,
                     .bytes = read_ + written_,
                     .flops = shards_.scaled(node_.results[0], 2 * count_of(query) * keys * widths),
                     .element_size = node_.call.operands[0].element_size,
                     .causal_length = node_.call.flag("is_causal") ? keys : 0};
    kernels_.push_back(attention);
    if (!own_.has_gradient) return;
    // The backward pass computes the scores again, and then four products.
    attention.pass = Work::kInputGradient;
    attention.flops = attention.flops * 2.5;
    attention.bytes = attention.bytes * 2;
    kernels_.push_back(attention);
  }

  // Two grouped products, and around them the sorting, the gate and the weighted sum.
  void add_experts() {
    constexpr int kStreams = 12;
    const RoutedSizes sizes = routed_sizes(shards_, node_, operands_);
    const Amount routed = sizes.tokens * 2 + sizes.features;
    const Amount weights = operand_bytes(3) + operand_bytes(4);
    const int element_size = node_.call.operands[0].element_size;
    Kernel product{.kind = Kernel::Kind::kProduct,
                   .operator_count = 4,
                   .launch_count = 2,
                   .bytes = routed + weights,
                   .flops = sizes.features *
                            (2.0 * static_cast<double>(node_.call.shape(0)[1]) / element_size),
                   .elements = sizes.tokens * (1.0 / element_size),
                   .element_size = is_float8_weight(3) ? 1 : element_size};
    kernels_.push_back(product);
    if (is_float8_weight(3)) add_float8_casts(Work::kForward, routed, weights);
    add_stream(Work::kForward, routed * 3, kStreams);
    if (!own_.has_gradient) return;
    product.pass = Work::kInputGradient;
    kernels_.insert(kernels_.end(), wants_gradient(3) ? 2 : 1, product);
    add_stream(Work::kInputGradient, routed * 4, kStreams);
  }

  const Shards& shards_;
  const Usage& usage_;
  const Graph::Node& node_;
  const Usage::Node& own_;
  const std::vector<LayoutRef>& operands_;
  const std::vector<LayoutRef>& results_;
  Amount read_;
  Amount written_;
  std::vector<Kernel> kernels_;
};

}  // namespace

Shape Shards::shape(const Layout& layout) const {
  if (coordinate_) return layout.local_shape(*coordinate_);
  Shape shape;
  for (const DimLayout& dim : layout.dims()) shape.push_back(largest_local_extent(dim));
  return shape;
}

Amount Shards::scaled(int value, double size) const {
  return usage_.values[value].has_samples ? Amount{0, size / usage_.row_count} : Amount{size, 0};
}

Amount Shards::bytes(int value, const Layout& layout) const {
  const int64_t count =
      coordinate_ ? element_count(layout.local_shape(*coordinate_)) : layout.largest_local_count();
  return scaled(value, static_cast<double>(count) * usage_.graph.values[value].type.element_size);
}

RoutedSizes routed_sizes(const Shards& shards, const Graph::Node& node,
                         const std::vector<LayoutRef>& operands) {
  const Amount tokens =
      shards.bytes(node.operands[0], *operands[0]) * static_cast<double>(node.call.shape(1).back());
  const auto width = static_cast<double>(node.call.shape(0).back());
  const auto weights = static_cast<double>(element_count(shards.shape(*operands[3])) +
                                           element_count(shards.shape(*operands[4])));
  return {tokens, tokens * (weights / static_cast<double>(node.call.shape(3)[0]) / width / width)};
}

Amount share_of_scan(const Shards& shards, const Graph::Node& node, const Layout& result) {
  const auto whole = static_cast<double>(std::max<int64_t>(element_count(result.shape()), 1));
  return shards.scaled(node.results[0],
                       static_cast<double>(element_count(shards.shape(result))) / whole);
}

std::vector<Kernel> kernels_of(const Shards& shards, int node,
                               const std::vector<LayoutRef>& operands,
                               const std::vector<LayoutRef>& results) {
  return OperatorWork(shards, node, operands, results).list();
}

RowFlops count_row_flops(const Usage& usage) {
  using enum Derivative::Family;
  const auto whole = [&](const std::vector<int>& values) {
    std::vector<LayoutRef> layouts;
    layouts.reserve(values.size());
    for (const int value : values)
      layouts.push_back(value < 0 ? nullptr
                                  : Layout::replicated(usage.graph.values[value].type.shape));
    return layouts;
  };
  const Shards shards(usage);
  RowFlops flops;
  for (int index = 0; index < std::ssize(usage.nodes); ++index) {
    const Graph::Node& node = usage.graph.nodes[index];
    const Derivative::Family family = usage.nodes[index].derivative.family;
    if (family == kView || family == kStream) continue;
    const bool has_weight =
        family != kAttention && std::ranges::any_of(node.operands, [&](int value) {
          return usage.values[value].is_weight;
        });
    // A scan's work grows with the tokens as a linear layer's does.
    double& total = has_weight || family == kScan ? flops.with_weights : flops.between_activations;
    for (const Kernel& kernel :
         kernels_of(shards, index, whole(node.operands), whole(node.results))) {
      // One of the five products of attention's backward pass repeats the scores.
      const bool repeats = family == kAttention && kernel.pass != Work::kForward;
      total += kernel.flops.per_row * (repeats ? 0.8 : 1);
    }
  }
  return flops;
}

}  // namespace shardwright
