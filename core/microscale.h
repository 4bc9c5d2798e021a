// Quantizing to MXFP4, MXFP8 and NVFP4. Every back end runs this code, and gives the same bytes.
#pragma once

#include "core/codes.h"
#include "core/mixed.h"
#include "core/random.h"

namespace genai_ops {

// How a block's largest magnitude gives its scale: e4m3fn's, or one of e8m0. From 0 to 4, the
// numbers are MSLK's.
enum class ScaleRounding : int32_t { e4m3 = -1, nearest, floor, even, stochastic, ceil, rceil };

struct MicroscaleProblem {
  int64_t rows, k, block;
  Dtype x_dtype, element;  // The element is e2m1 or e4m3fn.
  Matrix x, q;
  BlockScales scale;  // e8m0, or e4m3fn for NVFP4. The back end clears `bytes` of them first.
  ScaleRounding rounding;
  const uint8_t* global_scale;  // One fp32 for each group, which multiplies x.
  const uint8_t* seed;          // One int64, if the rounding is stochastic.
  // Each group's scales are blocked alone. Rows that are in no group get codes of zero.
  Counts group_sizes;
  int64_t group_count;
};

// One row of a problem.
struct MicroscaleRow {
  int64_t index;
  uint8_t* scales;
  float global_scale;
};

GENAI_ANYWHERE static inline MicroscaleRow microscale_row(const MicroscaleProblem& p, int64_t row,
                                                          const GroupPlace& group) {
  const int64_t offset = p.scale.down(row - group.span.start + group.padded_start);
  return {row, const_cast<uint8_t*>(p.scale.data) + offset,
          p.global_scale ? read<float>(p.global_scale, group.index) : 1};
}

template <Dtype kElement>
GENAI_ANYWHERE static inline uint32_t e8m0_scale(float amax, ScaleRounding rounding,
                                                 uint32_t noise) {
  constexpr int kTopExponent = kElement == Dtype::e2m1 ? 2 : 8;
  constexpr int kDropped = kElement == Dtype::e2m1 ? 22 : 20;
  constexpr uint32_t kOne = 1 << 23, kRootOfTwo = 0x3504F4;
  const uint32_t bits = as_bits(amax) & 0x7FFFFFFF;
  if (bits >= 0x7F800000) return kE8m0Nan;
  if (rounding == ScaleRounding::rceil) {
    const uint32_t ratio = as_bits(amax / largest_of(kElement));
    return ratio <= kOne / 2 ? 0 : (ratio + kOne - 1) >> 23;
  }
  const uint32_t added = rounding == ScaleRounding::nearest      ? kOne - kRootOfTwo
                         : rounding == ScaleRounding::even       ? (1 << (kDropped - 1)) - 1
                         : rounding == ScaleRounding::stochastic ? noise << 6
                         : rounding == ScaleRounding::ceil       ? kOne - 1
                                                                 : 0;
  const int exponent = (bits + added) >> 23;
  return exponent < kTopExponent ? 0 : (exponent < 254 ? exponent : 254) - kTopExponent;
}

GENAI_ANYWHERE static inline uint32_t e4m3_scale(float amax, float global_scale) {
  const float wanted = amax / largest_of(Dtype::e2m1) * global_scale;
  if (wanted != wanted || amax - amax != 0) return 0x7F;
  return small_float_code(wanted < 0x1p-9f ? 0x1p-9f : wanted > 448 ? 448 : wanted, 3, 7);
}

// Saturates. With noise, of 16 bits, it rounds up in proportion to the distance from below.
template <Dtype kElement, bool kHasNoise>
GENAI_ANYWHERE static inline uint32_t element_code(float value, uint32_t noise) {
  constexpr bool kIsFp4 = kElement == Dtype::e2m1;
  constexpr int kMantissaBits = kIsFp4 ? 1 : 3, kBias = kIsFp4 ? 1 : 7;
  const int32_t bits = as_bits(value) & 0x7FFFFFFF, largest = as_bits(largest_of(kElement));
  const float magnitude = as_float(bits < largest ? bits : largest);
  uint32_t code = small_float_code(magnitude, kMantissaBits, kBias);
  if constexpr (kHasNoise) {
    code -= small_float_value(code, kMantissaBits, kBias) > magnitude;
    const float below = small_float_value(code, kMantissaBits, kBias);
    const float above = small_float_value(code + 1, kMantissaBits, kBias);
    code += (magnitude - below) * 65536 > (above - below) * float(noise);
  }
  return code | as_bits(value) >> 31 << (kIsFp4 ? 3 : 7);
}

// Writes a block's scale, and gives it. `load(first, values)` gives kMixedBlockUnit elements of the
// row.
template <Dtype kElement, class Load>
GENAI_ANYWHERE static inline uint32_t find_scale(const MicroscaleProblem& p,
                                                 const MicroscaleRow& row, uint32_t block,
                                                 const Load& load) {
  constexpr int kRun = kMixedBlockUnit;
  const uint32_t first = block * p.block, end = first + p.block;
  float values[kRun];
  int32_t largest = 0;  // Without their signs, floats order as their bits do, with NaN on top.
  for (uint32_t run = first; run < end; run += kRun) {
    load(run, values);
    for (int i = 0; i < kRun; ++i) {
      const int32_t bits = as_bits(values[i]) & 0x7FFFFFFF;
      largest = bits > largest ? bits : largest;
    }
  }
  const uint32_t key = p.seed ? row_key(read<int64_t>(p.seed), row.index) : 0;
  const bool is_mx = p.scale.dtype == Dtype::e8m0;
  const uint32_t scale = is_mx ? e8m0_scale<kElement>(as_float(largest) * row.global_scale,
                                                      p.rounding, rounding_noise(~key, block))
                               : e4m3_scale(as_float(largest), row.global_scale);
  row.scales[p.scale.along(block)] = scale;
  return scale;
}

// `store(first, codes)` takes kMixedBlockUnit codes.
template <Dtype kElement, class Load, class Store>
GENAI_ANYWHERE static inline void encode_block(const MicroscaleProblem& p, const MicroscaleRow& row,
                                               uint32_t block, uint32_t scale, const Load& load,
                                               const Store& store) {
  constexpr int kRun = kMixedBlockUnit;
  const uint32_t first = block * p.block, end = first + p.block;
  const uint32_t key = p.seed ? row_key(read<int64_t>(p.seed), row.index) : 0;
  const bool is_mx = p.scale.dtype == Dtype::e8m0;
  float values[kRun];
  const bool is_nan = scale == (is_mx ? kE8m0Nan : 0x7F);
  const float factor = is_mx ? row.global_scale * as_float((254 - scale) << 23)
                             : row.global_scale / small_float_value(scale, 3, 7);
  for (uint32_t run = first; run < end; run += kRun) {
    uint32_t codes[kRun] = {};
    load(run, values);
    if (!is_nan && p.seed) {
      for (int i = 0; i < kRun; ++i) {
        codes[i] = element_code<kElement, true>(values[i] * factor, rounding_noise(key, run + i));
      }
    } else if (!is_nan) {
      for (int i = 0; i < kRun; ++i)
        codes[i] = element_code<kElement, false>(values[i] * factor, 0);
    }
    store(run, codes);
  }
}

template <Dtype kElement, class Load, class Store>
GENAI_ANYWHERE static inline void quantize_block(const MicroscaleProblem& p,
                                                 const MicroscaleRow& row, uint32_t block,
                                                 const Load& load, const Store& store) {
  encode_block<kElement>(p, row, block, find_scale<kElement>(p, row, block, load), load, store);
}

}  // namespace genai_ops
