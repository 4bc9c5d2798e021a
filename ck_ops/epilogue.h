// Scales a thread's sums, adds the bias, and stores them in any type and at any alignment.
#pragma once

#include <type_traits>

#include "ck_ops/task.h"
#include "gpu_ops/elements.h"

namespace genai_ops::ck_ops {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

template <int kCount, class Body>
GENAI_DEVICE void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// The compiler cannot tell that a pointer from a table is to global memory. Its generic accesses
// would also make every barrier wait for them.
template <class T>
GENAI_DEVICE auto& in_global_memory(const uint8_t* address) {
  typedef T Unaligned __attribute__((aligned(1), may_alias));
  struct Holder {
    Unaligned value;
  };
  return *(__attribute__((address_space(1))) Holder*)address;
}

template <class T>
GENAI_DEVICE T load(const uint8_t* address) {
  return in_global_memory<T>(address).value;
}

// In as few stores as can be.
template <int kCount>
GENAI_DEVICE void store_words(uint8_t* to, const uint32_t* words) {
  constexpr int kAtOnce = kCount >= 4 ? 4 : kCount >= 2 ? 2 : 1;
  Vector<uint32_t, kAtOnce> vector;
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) vector[i] = words[i];
  in_global_memory<decltype(vector)>(to).value = vector;
  if constexpr (kCount > kAtOnce) store_words<kCount - kAtOnce>(to + 4 * kAtOnce, words + kAtOnce);
}

// Sums of int8 products wrap around, as a matrix instruction's do.
template <class Sum>
GENAI_DEVICE Sum wrapping_sum(Sum a, Sum b) {
  using Wrapping = std::conditional_t<std::is_integral_v<Sum>, uint32_t, Sum>;
  return Wrapping(a) + Wrapping(b);
}

// Past the last row this reads that row's again, for results that are never stored.
GENAI_DEVICE float scale_of_row(const Scales& scales, int row, int rows) {
  return load<float>(scales.data + std::min(row, rows - 1) * scales.row_bytes);
}

// A run of a tile's columns. All that it needs is read at once, because a load that follows a store
// waits for that store too.
template <int kCount>
struct Columns {
  // Block scales are applied in the main loop.
  GENAI_DEVICE void read(const Task& task, int first_column, bool block_scaled) {
    const GemmGroup& tile = task.tile;
    const int n = tile.n;
    first = first_column;
    uint32_t bits[kCount];
    unrolled<kCount>([&](int i) { w_scale[i] = 1, bias[i] = -0.0f; });
    if (!block_scaled && tile.w_scale.data) {
      unrolled<kCount>([&](int i) { w_scale[i] = scale_of_row(tile.w_scale, first + i, n); });
    }
    if (!tile.bias) return;
    const Dtype dtype = task.epilogue.bias_dtype;
    if (dtype == Dtype::f32) {
      unrolled<kCount>(
          [&](int i) { bias[i] = load<float>(tile.bias + 4 * std::min(first + i, n - 1)); });
    } else {
      unrolled<kCount>(
          [&](int i) { bits[i] = load<uint16_t>(tile.bias + 2 * std::min(first + i, n - 1)); });
      unrolled<kCount>([&](int i) {
        bias[i] = dtype == Dtype::f16 ? gpu::f16_value(bits[i]) : gpu::float_of(bits[i] << 16);
      });
    }
  }

  template <class Sum>
  GENAI_DEVICE void write(const Task& task, int row, float x_scale,
                          const Sum (&sums)[kCount]) const {
#pragma clang fp contract(off)  // Every back end rounds after each step.
    const Dtype dtype = task.epilogue.y_dtype;
    const int count = int(task.tile.n) - first;
    if (row >= int(task.tile.m)) return;
    uint32_t bits[kCount];
    unrolled<kCount>([&](int i) {
      bits[i] =
          gpu::bits_of(float(sums[i]) * task.epilogue.factor * x_scale * w_scale[i] + bias[i]);
      if (std::is_integral_v<Sum> && dtype == Dtype::i32) bits[i] = sums[i];
    });
    const bool is_narrow = bytes_of_float(dtype) == 2;
    if (dtype == Dtype::bf16) {
      unrolled<kCount>(
          [&](int i) { bits[i] = __builtin_bit_cast(uint16_t, __bf16(gpu::float_of(bits[i]))); });
    } else if (dtype == Dtype::f16) {
      unrolled<kCount>([&](int i) { bits[i] = gpu::f16_bits(gpu::float_of(bits[i])); });
    }
    uint8_t* const y = task.tile.y.row(row) + first * (is_narrow ? 2 : 4);
    if constexpr (kCount > 1) {
      if (count >= kCount) {
        if (!is_narrow) return store_words<kCount>(y, bits);
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) bits[i] = bits[2 * i] | bits[2 * i + 1] << 16;
        return store_words<kCount / 2>(y, bits);
      }
    }
    // The last columns of a ragged N.
#pragma nounroll
    for (int stored = 0; stored < std::min(count, kCount); ++stored) {
      if (is_narrow) {
        in_global_memory<uint16_t>(y + 2 * stored).value = bits[0];
      } else {
        in_global_memory<uint32_t>(y + 4 * stored).value = bits[0];
      }
#pragma unroll
      for (int i = 1; i < kCount; ++i) bits[i - 1] = bits[i];
    }
  }

  int first;
  float w_scale[kCount], bias[kCount];
};

}  // namespace genai_ops::ck_ops
