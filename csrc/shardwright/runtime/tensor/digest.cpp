#include "shardwright/runtime/tensor/digest.h"

#include <ATen/Functions.h>

#include <cstring>

namespace shardwright {
namespace {

// The constants of SplitMix64.
constexpr uint64_t kPositionFactor = 0x9E3779B97F4A7C15ULL;
constexpr uint64_t kFirstFactor = 0xBF58476D1CE4E5B9ULL;
constexpr uint64_t kSecondFactor = 0x94D049BB133111EBULL;

constexpr int64_t kDigestWordBytes = 8;
// This bounds the device's temporaries.
constexpr int64_t kMostWordsInLaunch = 1U << 22U;

uint64_t mixed_word(uint64_t word, uint64_t position) {
  word += position * kPositionFactor;
  word = (word ^ (word >> 30U)) * kFirstFactor;
  word = (word ^ (word >> 27U)) * kSecondFactor;
  return word ^ (word >> 31U);
}

// The same as `mixed_word`. Devices have only signed words, whose shifts need a mask.
at::Tensor mixed_words(const at::Tensor& words, uint64_t first_position) {
  at::Tensor mixed = at::arange(words.numel(), words.options());
  mixed.add_(static_cast<int64_t>(first_position)).mul_(static_cast<int64_t>(kPositionFactor));
  mixed.add_(words);
  const auto fold = [&](uint64_t shift) -> at::Tensor& {
    return mixed.bitwise_xor_(at::bitwise_right_shift(mixed, static_cast<int64_t>(shift))
                                  .bitwise_and_(static_cast<int64_t>(UINT64_MAX >> shift)));
  };
  fold(30).mul_(static_cast<int64_t>(kFirstFactor));
  fold(27).mul_(static_cast<int64_t>(kSecondFactor));
  return fold(31);
}

// The last word is filled with zeros.
at::Tensor words_of_dense(const at::Tensor& dense) {
  at::Tensor bytes = dense.as_strided({dense.numel()}, {1}).view(at::kByte);
  const int64_t missing = (kDigestWordBytes - bytes.numel() % kDigestWordBytes) % kDigestWordBytes;
  if (missing > 0 || bytes.storage_offset() % kDigestWordBytes != 0)
    bytes = at::cat({bytes, at::zeros({missing}, bytes.options())});
  return bytes.view(at::kLong);
}

}  // namespace

bool has_readable_elements(const at::Tensor& plain) {
  return !plain.is_meta() && plain.layout() == at::kStrided && !plain.is_quantized() &&
         !plain.is_nested() && !plain._is_zerotensor() && plain.has_storage() &&
         !plain.key_set().has(c10::DispatchKey::Python);
}

void ElementDigest::add(const at::Tensor& plain) {
  if (!has_readable_elements(plain) || plain.numel() == 0) return;
  const at::Tensor dense = plain.detach().resolve_conj().resolve_neg().contiguous();
  if (!waiting_.empty() && waiting_[0].device() != dense.device()) launch();
  if (!dense.is_cpu()) {
    for (const at::Tensor& words : words_of_dense(dense).split(kMostWordsInLaunch)) {
      if (waiting_count_ + words.numel() > kMostWordsInLaunch) launch();
      waiting_.push_back(words);
      waiting_count_ += words.numel();
      position_ += words.numel();
    }
    return;
  }
  const auto* const bytes = static_cast<const char*>(dense.const_data_ptr());
  const size_t size = dense.nbytes();
  uint64_t sum = 0;
  uint64_t position = position_;
  size_t start = 0;
  for (uint64_t word = 0; start + sizeof(word) <= size; start += sizeof(word)) {
    std::memcpy(&word, bytes + start, sizeof(word));
    sum += mixed_word(word, position++);
  }
  if (uint64_t word = 0; start < size) {
    std::memcpy(&word, bytes + start, size - start);
    sum += mixed_word(word, position++);
  }
  on_host_ += sum;
  position_ = position;
}

void ElementDigest::launch() {
  if (waiting_.empty()) return;
  const at::Tensor words = waiting_.size() == 1 ? waiting_[0] : at::cat(waiting_);
  const at::Tensor sum = mixed_words(words, position_ - waiting_count_).sum();
  on_device_ = on_device_.defined() ? on_device_.add(sum.to(on_device_.device())) : sum;
  waiting_.clear();
  waiting_count_ = 0;
}

at::Tensor ElementDigest::on_device() {
  launch();
  return on_device_;
}

}  // namespace shardwright
