// The value of one code, and the code of one value, alike on a CPU and in a GPU kernel.
//
// A CPU compiles these once for each instruction set, so they have internal linkage.
#pragma once

#include "core/anywhere.h"
#include "core/dtype.h"

namespace genai_ops {

GENAI_ANYWHERE static inline float as_float(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}
GENAI_ANYWHERE static inline uint32_t as_bits(float value) {
  return __builtin_bit_cast(uint32_t, value);
}

inline constexpr uint32_t kE8m0Nan = 255;

GENAI_ANYWHERE static inline float e8m0_value(uint32_t code) {
  // Code 0 is a subnormal, and the same bit makes code 255 a NaN.
  return as_float(code << 23 | (code == 0 || code == kE8m0Nan ? 1 << 22 : 0));
}

// An unsigned small float, with every exponent taken as finite.
GENAI_ANYWHERE static inline float small_float_value(uint32_t code, int mantissa_bits, int bias) {
  const float normal = as_float((code << (23 - mantissa_bits)) + ((127 - bias) << 23));
  return code >> mantissa_bits ? normal : 2 * normal - as_float((128 - bias) << 23);
}

// The nearest one, ties to even. The magnitude must be in range.
GENAI_ANYWHERE static inline uint32_t small_float_code(float magnitude, int mantissa_bits,
                                                       int bias) {
  const int dropped = 23 - mantissa_bits;
  const int32_t smallest = (128 - bias) << 23, own = as_bits(magnitude) & 0x7F800000;
  const uint32_t binade = own > smallest ? own : smallest, rounder = binade + (dropped << 23);
  // The rounder's last place is the format's spacing, so adding it makes the hardware round.
  return as_bits(magnitude + as_float(rounder)) - rounder + ((binade - smallest) >> dropped);
}

// For i4, e2m1 and the FP8 types.
GENAI_ANYWHERE static inline float code_value(Dtype dtype, uint32_t code) {
  if (dtype == Dtype::i4) return float(int(code ^ 8) - 8);
  if (dtype == Dtype::e2m1) {
    return as_float(as_bits(small_float_value(code & 7, 1, 1)) | (code & 8) << 28);
  }
  const Fp8Format format = fp8_format(dtype);
  uint32_t bits =
      as_bits(small_float_value(code & 0x7F, format.mantissa_bits, format.exponent_bias));
  if (as_float(bits) > format.largest) bits = (code & 0x7F) == 0x7C ? 0x7F800000 : 0x7FC00000;
  return as_float(format.fnuz && code == 0x80 ? 0x7FC00000 : bits | (code & 0x80) << 24);
}

// The nearest value of e4m3fn. It saturates, and keeps a NaN.
GENAI_ANYWHERE static inline float rounded_to_e4m3(float value) {
  const uint32_t sign = as_bits(value) & 0x80000000;
  const float magnitude = as_float(as_bits(value) ^ sign);
  const uint32_t code = small_float_code(magnitude < 448 ? magnitude : 448, 3, 7);
  return value == value ? as_float(as_bits(small_float_value(code, 3, 7)) | sign) : value;
}

}  // namespace genai_ops
