// The narrow float types, by their definitions. This shares no code with the kernels that it
// checks.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace genai_ops::sim::ptx {

struct FloatType {
  int exponent_bits, mantissa_bits;
  bool has_infinity;  // Without one, only the last code is NaN.

  constexpr uint32_t sign() const { return 1 << (exponent_bits + mantissa_bits); }
  constexpr uint32_t nan() const { return sign() - 1; }
  constexpr uint32_t largest() const {
    return sign() - 1 - (has_infinity ? 1 << mantissa_bits : 1);
  }
  // The exponent of the last place of a subnormal value.
  constexpr int least() const { return 2 - (1 << (exponent_bits - 1)) - mantissa_bits; }

  float value(uint32_t code) const {
    const uint32_t bits = code & nan(), field = bits >> mantissa_bits;
    const uint32_t digits = (bits & ((1 << mantissa_bits) - 1)) | (field > 0) << mantissa_bits;
    const float magnitude = bits <= largest()
                                ? std::ldexp(float(digits), least() + field - (field > 0))
                            : has_infinity && bits == largest() + 1 ? INFINITY
                                                                    : NAN;
    return code & sign() ? -magnitude : magnitude;
  }

  // To nearest even. Past the largest value comes infinity, unless it `saturates`.
  uint32_t nearest(double number, bool saturates = false) const {
    if (number != number) return nan();
    const double magnitude = std::min(std::fabs(number), 0x1p200);
    const int exponent = int(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023;
    const int place = std::max(exponent - mantissa_bits, least());
    const double places = magnitude * std::bit_cast<double>(uint64_t(1023 - place) << 52);
    const uint32_t bits = ((place - least()) << mantissa_bits) + uint32_t(places + 0x1p52 - 0x1p52);
    return std::min(bits, largest() + !saturates) | (std::signbit(number) ? sign() : 0);
  }
};

inline constexpr FloatType kE4m3{4, 3, false}, kF16{5, 10, true}, kBf16{8, 7, true};

// The same as `value`, from a table.
template <const FloatType& kType>
inline const auto kValues = [] {
  std::array<float, 2 * kType.sign()> values;
  for (uint32_t code = 0; code < values.size(); ++code) values[code] = kType.value(code);
  return values;
}();

}  // namespace genai_ops::sim::ptx
