// silu(x) * up. Every operation here is a plain fp32 one, in the order of genai_ops.reference, so
// that every back end gives the same bits; a library's exp would not.
#pragma once

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

// e^t as 2^n * e^r. Infinite from t = 88.4, and too small to change 1 + e^t below t = -30.
template <class Isa, class F32>
GENAI_INLINE F32 exponential(F32 t) {
  // Adding this rounds to an integer n, and leaves n + 127 in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  // ln 2 in two parts, the first short enough for n times it to be exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  t = min(max(t, splat<F32>(-30.0f)), splat<F32>(89.0f));
  const F32 rounded = t * 1.44269504f + kRounder, n = rounded - kRounder;
  const F32 r = t - n * kLn2High - n * kLn2Low, r2 = r * r;
  // Taylor's series to r^6, grouped to keep the chain of operations short.
  const F32 low = r * float(1.0 / 6) + 0.5f;
  const F32 high = r2 * float(1.0 / 720) + (r * float(1.0 / 120) + float(1.0 / 24));
  return ((high * r2 + low) * r2 + r + 1.0f) * F32(typename Isa::U32(rounded) << 23);
}

template <class Isa, Dtype kIn, Dtype kOut>
void silu_mul(const uint8_t* x, const uint8_t* up, uint8_t* y, int64_t count) {
  constexpr int64_t kInBytes = Isa::kLanes * size_of(kIn), kAhead = 1024;
  const auto vector = [](const uint8_t* gate, const uint8_t* factor, uint8_t* to) {
    const auto values = load_floats<Isa, kIn>(gate);
    const auto silu = values / (exponential<Isa>(-values) + 1.0f);
    store_floats<Isa, kOut>(to, silu * load_floats<Isa, kIn>(factor));
  };
  for (; count >= Isa::kLanes; count -= Isa::kLanes) {
    prefetch_l1(x + kAhead);
    prefetch_l1(up + kAhead);
    vector(x, up, y);
    x += kInBytes, up += kInBytes, y += Isa::kLanes * size_of(kOut);
  }
  if (count) {
    uint8_t end[Isa::kLanes * size_of(kOut)];
    const int64_t bytes = count * size_of(kIn);
    vector(Padded<kInBytes>(x, bytes).bytes, Padded<kInBytes>(up, bytes).bytes, end);
    std::memcpy(y, end, count * size_of(kOut));
  }
}

}  // namespace
}  // namespace genai_ops::cpu
