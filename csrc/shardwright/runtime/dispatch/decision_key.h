#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <bit>

#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {

// All that a decision depends on: the operator and its circumstances, then each operand, then each
// other argument that matters. Typed and boxed arguments give the same words.
class DecisionKey {
 public:
  DecisionKey(const OperatorInfo& info, const DeviceMesh& mesh, int64_t circumstances = 0,
              const void* loss_mesh = nullptr) {
    add_all({address(&info), address(&mesh), circumstances, address(loss_mesh)});
  }

  void add_operand(const c10::TensorImpl& tensor, const Layout* layout, int64_t argument) {
    add_all({address(layout), (argument * 256 + tensor.dim()) * 256 +
                                  static_cast<int64_t>(tensor.dtype().toScalarType())});
    if (layout == nullptr) add_all(tensor.sizes());
    add_all(tensor.strides());
  }

  void add_integers(at::IntArrayRef values) {
    add_all({kList, static_cast<int64_t>(values.size())});
    add_all(values);
  }

  void add_argument(const c10::IValue& value) {
    if (value.isInt() || value.isBool()) {
      add_all({kInteger, value.isInt() ? value.toInt() : value.toBool() ? 1 : 0});
    } else if (value.isDouble()) {
      add_all({kReal, std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isList()) {
      const auto elements = value.toListRef();
      add_all({kList, static_cast<int64_t>(elements.size())});
      for (const c10::IValue& element : elements)
        add_all(element.isInt() ? element.toInt() : word_for(element));
    } else if (!value.isTensor()) {
      add_all({kOther, word_for(value)});
    }
  }

  bool operator==(const DecisionKey& other) const { return words_ == other.words_; }
  struct Hash {
    // The products do not wait for each other, as those of a chain would.
    size_t operator()(const DecisionKey& key) const noexcept {
      uint64_t hash = 0;
      for (const int64_t word : key.words_)
        hash = std::rotl(hash, 5) + static_cast<uint64_t>(word) * 0x9E3779B97F4A7C15ULL;
      return mix_hash(hash, 0);
    }
  };

 private:
  enum Tag : int8_t { kOther = -1, kInteger = -2, kReal = -3, kList = -4 };

  static int64_t address(const void* pointer) { return std::bit_cast<int64_t>(pointer); }
  static int64_t word_for(const c10::IValue& value) {
    if (value.isString()) return static_cast<int64_t>(hash_bytes(0, value.toStringView()));
    if (value.isDouble()) return std::bit_cast<int64_t>(value.toDouble());
    return holds_tensor(value) || (value.isBool() && value.toBool()) ? 1 : 0;
  }
  void add_all(at::IntArrayRef words) {
    for (const int64_t word : words) words_.push_back(word);
  }

  c10::SmallVector<int64_t, 32> words_;
};

}  // namespace shardwright
