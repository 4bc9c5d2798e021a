// silu(x) * up. Every operation here is a plain fp32 one, in the order of genai_ops.reference, so
// that every back end gives the same bits; a library's exp would not.
#pragma once

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kSiluVectors = 32;

// silu(x) is x / (1 + e^-x), and e^-x is 2^n * e^r. That is infinite below x = -88.4, and too
// small to change the sum above x = 30.
template <class Isa, Dtype kIn, Dtype kOut>
GENAI_INLINE void silu_mul_vectors(const uint8_t* x, const uint8_t* up, uint8_t* y, int64_t count,
                                   int64_t ahead) {
  using F32 = typename Isa::F32;
  constexpr int64_t kInBytes = Isa::kLanes * size_of(kIn);
  // Adding this rounds to an integer n, and leaves n + 127 in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  // ln 2 in two parts, the first short enough for n times it to be exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // As one loop, each vector's chain of operations is too long for the CPU to overlap the next.
  F32 rounded[kSiluVectors], partial[kSiluVectors];
  for (int64_t i = 0; i < count; ++i) {
    prefetch_l1(x + i * kInBytes + ahead);
    const F32 t =
        min(max(-load_floats<Isa, kIn>(x + i * kInBytes), splat<F32>(-30.0f)), splat<F32>(89.0f));
    rounded[i] = t * 1.44269504f + kRounder;
    const F32 n = rounded[i] - kRounder;
    partial[i] = t - n * kLn2High - n * kLn2Low;
  }
  // The division of one vector runs beside the series of a later one.
  constexpr int64_t kLag = 4;
  for (int64_t i = 0; i < count + kLag; ++i) {
    if (i < count) {
      prefetch_l1(up + i * kInBytes + ahead);
      // Taylor's series to r^6.
      const F32 r = partial[i], r2 = r * r;
      const F32 low = r * float(1.0 / 6) + 0.5f;
      const F32 high = r2 * float(1.0 / 720) + (r * float(1.0 / 120) + float(1.0 / 24));
      partial[i] = (high * r2 + low) * r2 + r + 1.0f;
    }
    if (const int64_t j = i - kLag; j >= 0) {
      const F32 power = F32(typename Isa::U32(rounded[j]) << 23);
      const F32 silu = load_floats<Isa, kIn>(x + j * kInBytes) / (partial[j] * power + 1.0f);
      store_floats<Isa, kOut>(y + j * Isa::kLanes * size_of(kOut),
                              silu * load_floats<Isa, kIn>(up + j * kInBytes));
    }
  }
}

template <class Isa, Dtype kIn, Dtype kOut>
void silu_mul(const uint8_t* x, const uint8_t* up, uint8_t* y, int64_t count) {
  constexpr int64_t kInBytes = Isa::kLanes * size_of(kIn), kOutBytes = Isa::kLanes * size_of(kOut);
  while (count >= Isa::kLanes) {
    const int64_t vectors = min(count / Isa::kLanes, kSiluVectors);
    silu_mul_vectors<Isa, kIn, kOut>(x, up, y, vectors, 2 * kSiluVectors * kInBytes);
    x += vectors * kInBytes, up += vectors * kInBytes, y += vectors * kOutBytes;
    count -= vectors * Isa::kLanes;
  }
  if (count) {
    uint8_t end[kOutBytes];
    const int64_t bytes = count * size_of(kIn);
    silu_mul_vectors<Isa, kIn, kOut>(Padded<kInBytes>(x, bytes).bytes,
                                     Padded<kInBytes>(up, bytes).bytes, end, 1, 0);
    std::memcpy(y, end, count * size_of(kOut));
  }
}

}  // namespace
}  // namespace genai_ops::cpu
