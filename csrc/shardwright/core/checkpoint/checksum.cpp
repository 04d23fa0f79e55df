#include "shardwright/core/checkpoint/checksum.h"

#include <array>
#include <cstring>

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
__attribute__((target("sse4.2")))
#endif
uint32_t crc32c_by_words(std::string_view bytes, uint32_t before) {
  uint64_t state = ~before;
  for (uint64_t word = 0; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
#ifdef __x86_64__
    state = _mm_crc32_u64(state, word);
#else
    state = __crc32cd(state, word);
#endif
  }
  return crc32c_portable(bytes, ~static_cast<uint32_t>(state));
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

}  // namespace shardwright
