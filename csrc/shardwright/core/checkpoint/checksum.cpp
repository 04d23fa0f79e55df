#include "shardwright/core/checkpoint/checksum.h"

#include <array>
#include <charconv>
#include <cstring>
#include <string>

#include "shardwright/core/error.h"

#ifdef __x86_64__
#include <nmmintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace shardwright {
namespace {

constexpr std::array<uint32_t, 256> kCrcOfByte = [] {
  constexpr uint32_t kPolynomial = 0x82F63B78;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = (table[byte] >> 1U) ^ ((table[byte] & 1U) != 0 ? kPolynomial : 0);
  }
  return table;
}();

#if defined(__x86_64__) || defined(__ARM_FEATURE_CRC32)
#ifdef __x86_64__
#define SHARDWRIGHT_CRC_TARGET __attribute__((target("sse4.2")))
#else
#define SHARDWRIGHT_CRC_TARGET
#endif

SHARDWRIGHT_CRC_TARGET uint32_t add_word(uint32_t state, const char* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
#ifdef __x86_64__
  return static_cast<uint32_t>(_mm_crc32_u64(state, word));
#else
  return __crc32cd(state, word);
#endif
}

constexpr size_t kWordBytes = 8;
constexpr size_t kLaneBytes = 4096;

// The state after a lane of zeros. It is linear, so the images of the 32 bits describe it.
uint32_t after_a_lane(uint32_t state) {
  static const std::array<uint32_t, 32> images = [] {
    const std::string zeros(kLaneBytes, '\0');
    std::array<uint32_t, 32> all{};
    for (uint32_t bit = 0; bit < all.size(); ++bit)
      all[bit] = ~crc32c_portable(zeros, ~(1U << bit));
    return all;
  }();
  uint32_t result = 0;
  for (uint32_t bit = 0; bit < images.size(); ++bit) result ^= images[bit] * ((state >> bit) & 1U);
  return result;
}

SHARDWRIGHT_CRC_TARGET uint32_t crc32c_by_words(std::string_view bytes, uint32_t before) {
  uint32_t state = ~before;
  // The instruction takes three cycles, but another can start in each.
  for (; bytes.size() >= 3 * kLaneBytes; bytes.remove_prefix(3 * kLaneBytes)) {
    uint32_t second = 0;
    uint32_t third = 0;
    for (size_t at = 0; at < kLaneBytes; at += kWordBytes) {
      state = add_word(state, &bytes[at]);
      second = add_word(second, &bytes[at + kLaneBytes]);
      third = add_word(third, &bytes[at + 2 * kLaneBytes]);
    }
    state = after_a_lane(after_a_lane(state) ^ second) ^ third;
  }
  for (; bytes.size() >= kWordBytes; bytes.remove_prefix(kWordBytes))
    state = add_word(state, &bytes.front());
  return crc32c_portable(bytes, ~state);
}
#endif

}  // namespace

uint32_t crc32c_portable(std::string_view bytes, uint32_t before) {
  uint32_t state = ~before;
  for (const char byte : bytes)
    state = kCrcOfByte[(state ^ static_cast<uint8_t>(byte)) & 0xFFU] ^ (state >> 8U);
  return ~state;
}

uint32_t crc32c(std::string_view bytes, uint32_t before) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) return crc32c_by_words(bytes, before);
#elif defined(__ARM_FEATURE_CRC32)
  return crc32c_by_words(bytes, before);
#endif
  return crc32c_portable(bytes, before);
}

std::string checksums_to_hex(const std::vector<uint32_t>& checksums) {
  std::string digits;
  for (const uint32_t checksum : checksums) {
    for (uint32_t shift = 32; shift > 0; shift -= 4)
      digits += "0123456789abcdef"[checksum >> (shift - 4) & 15U];
  }
  return digits;
}

std::vector<uint32_t> checksums_from_hex(std::string_view digits) {
  if (digits.size() % 8 != 0 || digits.find_first_not_of("0123456789abcdef") != std::string::npos)
    fail("a checksum is not 8 hex digits");
  std::vector<uint32_t> checksums(digits.size() / 8);
  for (size_t index = 0; index < checksums.size(); ++index)
    std::from_chars(&digits[8 * index], &digits[8 * index] + 8, checksums[index], 16);
  return checksums;
}

}  // namespace shardwright
