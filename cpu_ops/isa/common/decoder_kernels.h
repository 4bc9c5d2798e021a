// The steps on one row that lie between a decoder block's GEMMs. Each rounds where torch's ops do.
#pragma once

#include "core/activation.h"
#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Isa, Dtype kType>
struct DecoderKernels {
  using F32 = typename Isa::F32;
  using Math = Activated<F32, typename Isa::U32>;
  static constexpr int64_t kSize = size_of(kType), kBytes = Isa::kLanes * kSize;

  static void rms_norm(const uint8_t* x, const uint8_t* weight, float epsilon, uint8_t* y,
                       int64_t count) {
    F32 squares{};
    int64_t at = 0;
    const auto add = [&](F32 values) { squares += values * values; };
    for (; at + kBytes <= count * kSize; at += kBytes) add(read(x + at));
    if (at < count * kSize) add(read(Padded<kBytes>(x + at, count * kSize - at).bytes));
    const float mean = reduce(squares, [](F32 a, F32 b) { return a + b; }) / count;
    const float factor = 1 / __builtin_sqrtf(mean + epsilon);
    map(y, count, [&](F32 values, F32 w) { return rounded(values * factor) * w; }, x, weight);
  }

  static void rotate(const uint8_t* x, const uint8_t* cos, const uint8_t* sin, uint8_t* y,
                     int64_t count) {
    const int64_t half = count / 2 * kSize;
    const auto turn = [](float sign) {
      return [sign](F32 own, F32 other, F32 cosines, F32 sines) {
        return rounded(own * cosines) + rounded(other * sines) * sign;
      };
    };
    map(y, count / 2, turn(-1), x, x + half, cos, sin);
    map(y + half, count / 2, turn(1), x + half, x, cos + half, sin + half);
  }

  static void add(const uint8_t* a, const uint8_t* b, uint8_t* y, int64_t count) {
    map(y, count, [](F32 one, F32 other) { return one + other; }, a, b);
  }

  static void gate(const Activation& given, const uint8_t* x, const uint8_t* up, uint8_t* y,
                   int64_t count) {
    const auto with = [&](Activation activation) __attribute__((always_inline)) {
      const auto gated = [activation](F32 values, F32 factors) __attribute__((always_inline)) {
        return rounded(Math::gate(activation, values)) * factors;
      };
      map(y, count, gated, x, up);
    };
    // The usual one gets a loop of its own, with no choice inside it.
    if (given.kind == ActivationKind::silu) return with({ActivationKind::silu, 0, given.limit});
    with(given);
  }

 private:
  GENAI_INLINE static F32 read(const uint8_t* from) { return load_floats<Isa, kType>(from); }

  GENAI_INLINE static F32 rounded(F32 values) {
    if constexpr (kType == Dtype::bf16) return Math::rounded_to_bf16(values);
    uint8_t narrow[kBytes];
    store_floats<Isa, kType>(narrow, values);
    return read(narrow);
  }

  // y = body(a vector from each of the rows)
  GENAI_INLINE static void map(uint8_t* y, int64_t count, auto body, const auto*... rows) {
    int64_t at = 0;
    for (; at + kBytes <= count * kSize; at += kBytes) {
      store_floats<Isa, kType>(y + at, body(read(rows + at)...));
    }
    if (const int64_t rest = count * kSize - at) {
      uint8_t end[kBytes];
      store_floats<Isa, kType>(end, body(read(Padded<kBytes>(rows + at, rest).bytes)...));
      std::memcpy(y + at, end, rest);
    }
  }
};

}  // namespace
}  // namespace genai_ops::cpu
