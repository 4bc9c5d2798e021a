// Dot kernels for e4m3 weights on Zen, which multiplies fp32 subnormals at full speed. There a code
// needs only shifting into an fp32 to become its value times about 2^-120: half the work of
// converting it, which lets one row of x keep up with memory. Intel would take a microcode assist
// for every subnormal code.
#pragma once

#include "cpu_ops/isa/avx2/primitives.h"
#include "cpu_ops/isa/common/dot_kernel.h"
#include "cpu_ops/isa/common/float_engine.h"
#include "cpu_ops/isa/common/subnormals.h"

namespace genai_ops::cpu {
namespace {

// Vector v of each four gets the elements 4 * lane + v. NaN becomes a number, and is only noted.
template <Dtype kType>
struct ShiftingWidener {
  using I8 = Vector<int8_t, 32>;
  using U8 = Vector<uint8_t, 32>;
  static constexpr int kVectors = 4;
  static constexpr bool kFnuz = fp8_format(kType).fnuz;

  I8 signed_extreme = {};
  U8 unsigned_top = {};

  GENAI_INLINE void operator()(const uint8_t* from, Avx2::F32* words) {
    const __m256i codes = load<__m256i>(from);
    // Each code, sign-extended and times 16, lies where a bf16 has its sign, exponent and mantissa.
    const auto even = Avx2::U32(_mm256_maddubs_epi16(_mm256_set1_epi16(16), codes));
    const auto odd = Avx2::U32(_mm256_srai_epi16(codes, 4));
    constexpr uint32_t kFields = 0x87F00000;
    words[0] = Avx2::F32((even << 16) & kFields);
    words[1] = Avx2::F32((odd << 16) & kFields);
    words[2] = Avx2::F32(even & kFields);
    words[3] = Avx2::F32(odd & kFields);
    signed_extreme = kFnuz ? min(signed_extreme, I8(codes)) : max(signed_extreme, I8(codes));
    if constexpr (!kFnuz) unsigned_top = max(unsigned_top, U8(codes));
  }

  GENAI_INLINE bool saw_nan() const {
    const I8 found =
        kFnuz ? signed_extreme == -128 : (signed_extreme == 127) | (unsigned_top == 255);
    return _mm256_movemask_epi8(__m256i(found));
  }
};

template <int kOdd>
struct EveryOther {
  static constexpr int lane(int i) { return 2 * i + kOdd; }
};

// Puts a row of x in the widener's order, and scales it up as far as the codes are scaled down, or
// as fp32's range allows. The factor still owed goes at the end of the cache line after the row.
inline void arrange_for_shifting(Word* row, int64_t words) {
  using F32 = Avx2::F32;
  using I32 = Avx2::I32;
  I32 top = {};
  for (int64_t at = 0; at < words; at += Avx2::kLanes) {
    top = max(top, load<I32>(row + at) & int32_t(kInfinityBits));
  }
  const int exponent = (reduce(top, [](I32 a, I32 b) { return max(a, b); }) >> 23) - 127;
  const int shift = min(127 - exponent, 112);
  const float factor = power_of_two(shift);
  for (int64_t at = 0; at < words; at += 4 * Avx2::kLanes) {
    F32 in[4];
    GENAI_UNROLL
    for (int v = 0; v < 4; ++v) in[v] = load<F32>(row + at + v * Avx2::kLanes) * factor;
    const F32 even[] = {shuffle<EveryOther<0>>(in[0], in[1]), shuffle<EveryOther<0>>(in[2], in[3])};
    const F32 odd[] = {shuffle<EveryOther<1>>(in[0], in[1]), shuffle<EveryOther<1>>(in[2], in[3])};
    store(row + at, shuffle<EveryOther<0>>(even[0], even[1]));
    store(row + at + Avx2::kLanes, shuffle<EveryOther<0>>(odd[0], odd[1]));
    store(row + at + 2 * Avx2::kLanes, shuffle<EveryOther<1>>(even[0], even[1]));
    store(row + at + 3 * Avx2::kLanes, shuffle<EveryOther<1>>(odd[0], odd[1]));
  }
  // A shifted code is 2^-112 of what the usual widener, which goes through fp16, makes of it.
  store(row + words + kCacheLine / sizeof(Word) - 1, power_of_two(112 - shift));
}

template <Dtype kType>
bool holds_nan(const Strip& w, int64_t row) {
  const uint8_t* const codes = w.rows.row(w.first + row);
  for (int64_t k = 0; k < w.depth; ++k) {
    const uint8_t code = codes[k / kStep * w.rows.step_bytes + k % kStep];
    if (fp8_format(kType).fnuz ? code == 0x80 : (code & 0x7F) == 0x7F) return true;
  }
  return false;
}

template <Dtype kType, int kRows>
void zen_dot(const DotArgs& args) {
  [[maybe_unused]] const KeepingSubnormals keeping;
  ShiftingWidener<kType> widener;
  dot_with<FloatEngine<Avx2>, kType, kRows>(args, widener);
  const bool saw_nan = widener.saw_nan();
  for (int64_t j = 0; j < args.w.count; ++j) {
    const bool is_nan = saw_nan && holds_nan<kType>(args.w, j);
    for (int i = 0; i < kRows; ++i) {
      float& sum = args.sums[i * args.sums_stride + j];
      sum = is_nan ? __builtin_nanf("") : sum * load<float>(args.x + (i + 1) * args.x_stride - 1);
    }
  }
}

template <Dtype kType, int kRows>
constexpr void add_zen_dots(GemmKernels& kernels) {
  kernels.arrange_x[kType] = arrange_for_shifting;
  kernels.dot[kRows - 1][kType] = zen_dot<kType, kRows>;
  if constexpr (kRows > 1) add_zen_dots<kType, kRows - 1>(kernels);
}

}  // namespace
}  // namespace genai_ops::cpu
