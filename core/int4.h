// Quantizes a weight to INT4, with the same bits on a CPU and in a GPU kernel.
#pragma once

#include "core/arrays.h"
#include "core/codes.h"

namespace genai_ops {

inline constexpr int64_t kLongestInt4Block = 256;

struct Int4Problem {
  int64_t rows, k, block;
  Dtype x_dtype;
  Matrix x, q;
  uint8_t* scales;            // bf16 [rows, k / block]
  const uint8_t* importance;  // fp32 [k]: how much each column's error counts.
};

// In these three, `Floats` is a float, or on a CPU a vector with a lane for each of a few rows.

// From -8 to 7, with ties to even. NaN gives -8.
template <class Floats>
GENAI_ANYWHERE static inline Floats nearest_int4(Floats value) {
  constexpr float kRounder = 3 << 22;  // Its last place is 1.
  const Floats rounded = value + kRounder - kRounder, least = Floats{} - 8, most = Floats{} + 7;
  const Floats at_least = rounded > least ? rounded : least;
  return at_least < most ? at_least : most;
}

template <class Floats>
GENAI_ANYWHERE static inline Floats int4_code(Floats value, Floats scale) {
  return scale != 0 ? nearest_int4(value / scale) : Floats{};
}

// The scale of block `index` with the least weighted error, by least squares. `value(i)` reads the
// block. A NaN or an infinity in it gives NaN.
template <class Floats, class Value>
GENAI_ANYWHERE static inline Floats fitted_int4_scale(const Int4Problem& p, int64_t index,
                                                      const Value& value) {
  // The element of largest magnitude is tried at each of these codes. That gives it the longer side
  // of INT4's range, so about half of the scales are negative.
  constexpr int kCount = 6;
  constexpr float kTrials[kCount] = {-8, -7, -7.35f, -7.7f, -8.3f, -8.6f};
  const int size = p.block;
  Floats low = value(0), high = low, mean{};
  for (int i = 1; i < size; ++i) {
    const Floats each = value(i);
    low = each < low ? each : low, high = each > high ? each : high;
  }
  const Floats top = high > -low ? high : low, divisor = top != 0 ? top : Floats{} + 1;
  for (int i = 0; !p.importance && i < size; ++i) {
    const Floats unit = value(i) / divisor;
    mean += unit * unit;
  }
  mean /= float(size);

  Floats products[kCount] = {}, squares[kCount] = {};
  for (int i = 0; i < size; ++i) {
    const Floats unit = value(i) / divisor;
    // With no better knowledge, large weights count as more important.
    const Floats weight =
        p.importance ? Floats{} + read<float>(p.importance, index * size + i) : unit * unit + mean;
    for (int trial = 0; trial < kCount; ++trial) {
      const Floats code = nearest_int4(unit * kTrials[trial]);
      products[trial] += weight * unit * code, squares[trial] += code * code * weight;
    }
  }
  Floats best{}, best_gain{};
  for (int trial = 0; trial < kCount; ++trial) {
    const Floats floor = Floats{} + 1e-30f, square = squares[trial];
    const Floats scale = products[trial] / (square > floor ? square : floor);
    const Floats gain = scale * products[trial];
    if (!trial) best = scale, best_gain = gain;
    best = gain > best_gain ? scale : best, best_gain = gain > best_gain ? gain : best_gain;
  }
  return best * top;
}

// Returns what was stored.
GENAI_ANYWHERE static inline float store_int4_scale(const Int4Problem& p, int64_t row,
                                                    int64_t index, float scale) {
  const uint32_t bits = as_bits(scale);
  const uint16_t bf16 = scale == scale ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
  write(p.scales, row * (p.k / p.block) + index, bf16);
  return as_float(uint32_t{bf16} << 16);
}

}  // namespace genai_ops
