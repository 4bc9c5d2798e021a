// The random bits of stochastic rounding. They depend on the seed and the element's position alone,
// so every back end and thread count gives the same bytes.
#pragma once

#include <cstdint>

#include "core/anywhere.h"

namespace genai_ops {

// Scrambles 32 bits, one to one. `Bits` is uint32_t or a vector of them.
template <class Bits>
GENAI_ANYWHERE static inline Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x45D9F3Bu;
  bits = (bits ^ (bits >> 16)) * 0x45D9F3Bu;
  return bits ^ (bits >> 16);
}

GENAI_ANYWHERE static inline uint32_t row_key(int64_t seed, int64_t row) {
  return scramble(scramble(uint32_t(row)) + uint32_t(seed));
}

// A uniform integer below 2^16.
template <class Bits>
GENAI_ANYWHERE static inline Bits rounding_noise(uint32_t key, Bits column) {
  return scramble(scramble(column) ^ key) >> 16;
}

}  // namespace genai_ops
