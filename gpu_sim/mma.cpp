// The model of NVIDIA's mma.sync, in the layout that the PTX manual gives for m16n8k16 on bf16 and
// fp16, and m16n8k32 on int8.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/dtype.h"
#include "gpu_sim/machine.h"

namespace genai_ops::sim {
namespace {

using FourWords = uint32_t __attribute__((vector_size(16)));

struct Operands {
  FourWords a, b, sums;
};

float f16_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float finite =
      std::ldexp(float(mantissa + (exponent ? 1024 : 0)), std::max(exponent, 1) - 25);
  const float magnitude = exponent < 31 ? finite : mantissa ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

template <class Sum, Dtype kType>
void multiply(Wave wave) {
  constexpr int kPerWord = 4 / size_of(kType), kDepth = 8 * kPerWord;
  const auto element = [](uint32_t word, int index) -> Sum {
    if constexpr (kType == Dtype::i8) return int8_t(word >> 8 * index);
    if constexpr (kType == Dtype::f16) return f16_value(word >> 16 * index);
    return std::bit_cast<Sum>(word >> 16 * index << 16);
  };
  const auto operands = [&](int lane) -> Operands& {
    return *static_cast<Operands*>(wave[lane]->operands);
  };
  if (std::count(wave.begin(), wave.end(), nullptr)) fail("some lanes did not reach an mma");
  Sum a[16][kDepth], b[8][kDepth];
  for (int lane = 0; lane < 32; ++lane) {
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kPerWord; ++i) {
        const int k = (4 * half + lane % 4) * kPerWord + i;
        a[lane / 4][k] = element(operands(lane).a[2 * half], i);
        a[lane / 4 + 8][k] = element(operands(lane).a[2 * half + 1], i);
        b[lane / 4][k] = element(operands(lane).b[half], i);
      }
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const Sum *const row = a[lane / 4 + i / 2 * 8], *const column = b[lane % 4 * 2 + i % 2];
      Sum sum = std::bit_cast<Sum>(uint32_t{operands(lane).sums[i]});
      for (int k = 0; k < kDepth; ++k) sum += row[k] * column[k];
      operands(lane).sums[i] = std::bit_cast<uint32_t>(sum);
    }
  }
}

}  // namespace

extern "C" FourWords genai_ops_sim_mma(FourWords a, FourWords b, FourWords sums, Dtype type) {
  Operands operands{a, b, sums};
  meet(type == Dtype::i8    ? multiply<uint32_t, Dtype::i8>
       : type == Dtype::f16 ? multiply<float, Dtype::f16>
                            : multiply<float, Dtype::bf16>,
       __builtin_return_address(0), &operands);
  return operands.sums;
}

}  // namespace genai_ops::sim
