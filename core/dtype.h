// Element types, and the facts about them that every back end needs.
#pragma once

#include <cstdint>

namespace genai_ops {

// Kernel tables are indexed by these values, and the FP8 types come first.
enum class Dtype : int32_t {
  e4m3fn,
  e4m3fnuz,
  e5m2,
  e5m2fnuz,
  bf16,
  f16,
  f32,
  i8,
  i32,
  i64,
  u8,
  b8,
  f64,
  e8m0,
  // A tensor's element holds two of these.
  e2m1,
  i4,
  other,
};

constexpr bool is_fp8(Dtype dtype) { return dtype <= Dtype::e5m2fnuz; }

constexpr int64_t bit_width(Dtype dtype) {
  if (is_fp8(dtype) || dtype == Dtype::i8 || dtype == Dtype::u8 || dtype == Dtype::b8) return 8;
  if (dtype == Dtype::bf16 || dtype == Dtype::f16) return 16;
  if (dtype == Dtype::f32 || dtype == Dtype::i32) return 32;
  if (dtype == Dtype::i64 || dtype == Dtype::f64) return 64;
  return dtype == Dtype::other ? 0 : dtype == Dtype::e8m0 ? 8 : 4;
}

constexpr int64_t bytes_of(Dtype dtype, int64_t count) {
  return (count * bit_width(dtype) + 7) >> 3;
}
constexpr int64_t size_of(Dtype dtype) { return bytes_of(dtype, 1); }

// As torch has it.
constexpr const char* name_of(Dtype dtype) {
  constexpr const char* kNames[] = {"float8_e4m3fn",
                                    "float8_e4m3fnuz",
                                    "float8_e5m2",
                                    "float8_e5m2fnuz",
                                    "bfloat16",
                                    "float16",
                                    "float32",
                                    "int8",
                                    "int32",
                                    "int64",
                                    "uint8",
                                    "bool",
                                    "float64",
                                    "float8_e8m0fnu",
                                    "float4_e2m1fn_x2",
                                    "int4"};
  static_assert(sizeof(kNames) / sizeof(*kNames) == int(Dtype::other));
  return kNames[int(dtype)];
}

struct Fp8Format {
  int mantissa_bits;
  int exponent_bias;
  float largest;
  bool fnuz;  // No infinity and no -0; 0x80 is the only NaN.
};

constexpr Fp8Format fp8_format(Dtype dtype) {
  switch (dtype) {
    case Dtype::e4m3fn:
      return {3, 7, 448.0f, false};
    case Dtype::e4m3fnuz:
      return {3, 8, 240.0f, true};
    case Dtype::e5m2:
      return {2, 15, 57344.0f, false};
    default:
      return {2, 16, 57344.0f, true};
  }
}

// What a quantizer scales a largest magnitude to, or 0 for a type that is not quantized to.
constexpr float largest_of(Dtype dtype) {
  if (dtype == Dtype::e2m1) return 6;
  return is_fp8(dtype) ? fp8_format(dtype).largest : dtype == Dtype::i8 ? 127 : 0;
}

}  // namespace genai_ops
