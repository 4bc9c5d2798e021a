// The matrix instructions: D = A B + C, on a square of 16 or 32.
//
// Lane l holds row l % side of A and that column of B, C and D. Its share of K is the (l / side)th
// run. Its register r of C and D is row 8 * (r / 4) + 4 * (l / side) + r % 4. That is the layout
// that AMD's matrix instruction calculator gives for CDNA 3. gfx950's deeper instructions may order
// K otherwise, but alike for A and B, which leaves the sums as they are.
#include <bit>

#include "core/arrays.h"
#include "core/codes.h"
#include "gpu_sim/fp8.h"
#include "gpu_sim/machine.h"

namespace genai_ops::sim {
namespace {

constexpr int kLanes = 64, kDeepest = 128;

// As intrinsics.py numbers them.
enum Type : int32_t { fp8, bf16, int8, f32, mxfp4 };

struct Operands {
  uint8_t* d;
  const uint8_t *a, *b, *c;
  int depth;
  float a_scale = 1, b_scale = 1;  // Of the lane's own run of K.
};

template <Type kType>
auto element(const uint8_t* values, int index) {
  if constexpr (kType == fp8) return kFp8Values[values[index]];
  if constexpr (kType == bf16) return std::bit_cast<float>(read<uint16_t>(values, index) << 16);
  if constexpr (kType == int8) return uint32_t(int8_t(values[index]));  // Sums wrap around.
  if constexpr (kType == mxfp4)
    return code_value(Dtype::e2m1, values[index / 2] >> index % 2 * 4 & 15);
  if constexpr (kType == f32) return read<float>(values, index);
}

template <Type kType, int kSide>
void multiply(Wave wave) {
  using Number = decltype(element<kType>(nullptr, 0));
  const Operands* lanes[kLanes];
  // The instruction ignores which lanes are active. An idle one's registers would hold anything.
  static const uint8_t kAnything[kDeepest] = {};
  uint8_t unused[64];
  int depth = 0;
  for (const Lane* lane : wave)
    depth = lane ? static_cast<Operands*>(lane->operands)->depth : depth;
  const Operands idle{unused, kAnything, kAnything, kAnything, depth};
  for (int l = 0; l < kLanes; ++l)
    lanes[l] = wave[l] ? static_cast<Operands*>(wave[l]->operands) : &idle;

  Number a[kSide][kDeepest], b[kDeepest][kSide], sums[kSide][kSide];
  const int run = depth * kSide / kLanes;
  for (int l = 0; l < kLanes; ++l) {
    for (int i = 0; i < run; ++i) {
      a[l % kSide][l / kSide * run + i] = element<kType>(lanes[l]->a, i);
      b[l / kSide * run + i][l % kSide] = element<kType>(lanes[l]->b, i);
      if constexpr (kType == mxfp4) {
        a[l % kSide][l / kSide * run + i] *= lanes[l]->a_scale;
        b[l / kSide * run + i][l % kSide] *= lanes[l]->b_scale;
      }
    }
  }
  for (int row = 0; row < kSide; ++row) {
    Number sum[kSide] = {};
    for (int k = 0; k < depth; ++k) {
#pragma omp simd
      for (int column = 0; column < kSide; ++column) sum[column] += a[row][k] * b[k][column];
    }
    std::copy_n(sum, kSide, sums[row]);
  }
  for (int l = 0; l < kLanes; ++l) {
    for (int r = 0; r < kSide * kSide / kLanes; ++r) {
      const Number sum = sums[8 * (r / 4) + 4 * (l / kSide) + r % 4][l % kSide];
      write(lanes[l]->d, r, read<Number>(lanes[l]->c, r) + sum);
    }
  }
}

template <int kSide>
constexpr WaveOperation kByType[] = {multiply<fp8, kSide>, multiply<bf16, kSide>,
                                     multiply<int8, kSide>, multiply<f32, kSide>};

}  // namespace

extern "C" void sim_mfma(uint8_t* d, const uint8_t* a, const uint8_t* b, const uint8_t* c, int side,
                         int depth, Type type, const void* site) {
  Operands operands{d, a, b, c, depth};
  meet((side == 16 ? kByType<16> : kByType<32>)[type], site, &operands);
}

// Each operand comes with its format, and with a word of e8m0 scales and the byte to take of it.
extern "C" void sim_scaled_mfma(uint8_t* d, const uint8_t* a, const uint8_t* b, const uint8_t* c,
                                const uint32_t* a_format, const uint32_t* b_format,
                                const uint32_t* a_byte, const uint8_t* a_scales,
                                const uint32_t* b_byte, const uint8_t* b_scales, const void* site) {
  constexpr uint32_t kE2m1 = 4;
  if (*a_format != kE2m1 || *b_format != kE2m1) fail("a scaled MFMA has a model only for e2m1");
  Operands operands{
      d, a, b, c, kDeepest, e8m0_value(a_scales[*a_byte]), e8m0_value(b_scales[*b_byte])};
  meet(multiply<mxfp4, 16>, site, &operands);
}

}  // namespace genai_ops::sim
