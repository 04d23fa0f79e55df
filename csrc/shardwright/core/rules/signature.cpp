#include "shardwright/core/rules/signature.h"

#include <algorithm>

namespace shardwright {
namespace {

std::string describe(const FactorDims& dims, const Signature& signature) {
  constexpr int kLetters = 26;
  std::string text;
  for (const FactorList& dim : dims) {
    std::string letters;
    for (const int factor : dim) {
      const char first = signature.factors[factor].splitting == Splitting::kNever ? 'A' : 'a';
      letters += static_cast<char>(first + factor % kLetters);
    }
    text += dim.empty() ? "1" : dim.size() == 1 ? letters : "(" + letters + ")";
  }
  return text;
}

}  // namespace

int Signature::add_factor(int64_t extent, Splitting splitting) {
  covered_if(extent >= 0);
  factors.push_back({extent, splitting});
  return static_cast<int>(factors.size()) - 1;
}

FactorDims Signature::add_dims(const Shape& shape, Splitting splitting) {
  FactorDims dims;
  dims.reserve(shape.size());
  for (const int64_t extent : shape) dims.push_back({add_factor(extent, splitting)});
  return dims;
}

void Signature::keep_whole(const FactorList& dim) {
  for (const int factor : dim) factors[factor].splitting = Splitting::kNever;
}

void Signature::forbid_empty_shards() {
  for (FactorInfo& factor : factors) {
    if (factor.splitting == Splitting::kAny) factor.splitting = Splitting::kNonEmpty;
  }
}

FactorDims Signature::broadcast(const Shape& shape, const FactorDims& full) const {
  covered_if(shape.size() <= full.size());
  FactorDims dims(full.end() - std::ssize(shape), full.end());
  const Shape full_shape = shape_of(dims);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == full_shape[dim]) continue;
    covered_if(shape[dim] == 1);
    dims[dim].clear();
  }
  return dims;
}

void Signature::pass_local_shape(std::string_view argument, const FactorDims& dims) {
  LocalArgument& local = local_arguments.emplace_back(LocalArgument{argument, {}});
  for (const FactorList& dim : dims) local.sizes.push_back({dim});
}

Shape Signature::extents_of(const FactorList& dim) const {
  Shape extents;
  for (const int factor : dim) extents.push_back(factors[factor].extent);
  return extents;
}

Shape Signature::shape_of(const FactorDims& dims) const {
  Shape shape(dims.size(), 1);
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    for (const int factor : dims[dim]) shape[dim] *= factors[factor].extent;
  }
  return shape;
}

std::string to_string(const Signature& signature) {
  const auto join = [&](const auto& tensors) {
    std::string text;
    for (size_t index = 0; index < tensors.size(); ++index) {
      text += (index == 0 ? "" : ",") + describe(tensors[index].dims, signature);
    }
    return text;
  };
  return join(signature.operands) + "->" + join(signature.results);
}

}  // namespace shardwright
