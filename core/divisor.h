#pragma once

#include <bit>
#include <cstdint>

namespace genai_ops {

// Divides numbers below 2^31 with one multiplication. A GPU has no instruction that divides.
struct Divisor {
  constexpr Divisor(uint32_t divisor = 1)
      : value(divisor),
        shift(std::bit_width(divisor - 1)),
        multiplier((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1) {}

  constexpr uint32_t quotient(uint32_t n) const {
    return (uint32_t(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }

  uint32_t value, shift, multiplier;
};

}  // namespace genai_ops
