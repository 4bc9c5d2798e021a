// INT8 pooling on Zen 4 and later.
#include "cpu_ops/isa/avx512/primitives.h"
#include "cpu_ops/isa/common/subnormal_pooling.h"

namespace genai_ops::cpu {

extern const TbeKernels kAvx512Tbe;

namespace {

// Takes a whole vector of codes at once, with no shuffle that crosses 128 bits.
struct WideDecoder : SubnormalDecoder<Avx512, RowFormat::i8> {
  using SubnormalDecoder::SubnormalDecoder;
  static constexpr int kVectors = 4, kElements = kVectors * Avx512::kLanes;

  GENAI_INLINE void add(const uint8_t* from, F32* sums) const {
    const U32 bytes = load<U32>(from);
    const U32 codes[] = {bytes & 0xFF, byte_alone(bytes, 1), byte_alone(bytes, 2), bytes >> 24};
    GENAI_UNROLL
    for (int i = 0; i < kVectors; ++i) add_one(codes[i], sums[i]);
  }

  GENAI_INLINE static void put_in_order(F32* sums) {
    GENAI_UNROLL
    for (int i = 0; i < kVectors; ++i) sums[i] *= 0x1p38f;
    RowDecoder<Avx512, RowFormat::i2>::put_in_order(sums);  // It too has four codes in a lane.
  }

  GENAI_INLINE static U32 byte_alone(U32 bytes, uint32_t place) {
    const U32 lane_starts{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    return U32(_mm512_shuffle_epi8(__m512i(bytes), __m512i(lane_starts + (0x80808000 + place))));
  }
};

PoolKernel pick(RowFormat format, int dim) {
  if (format != RowFormat::i8) return nullptr;
  return kernel_for_width<kCommonWidths>(dim, []<int kDim>() -> PoolKernel {
    // At other widths, the longer unit would do more work over again than it saves.
    if constexpr (round_up(kDim, Avx512::kLanes) % WideDecoder::kElements == 0) {
      return pool_subnormals<Avx512, RowFormat::i8, kDim, kAvx512Tbe, WideDecoder>;
    } else if constexpr (kDim >= Avx512::kLanes) {
      return pool_subnormals<Avx512, RowFormat::i8, kDim, kAvx512Tbe>;
    }
    return nullptr;
  });
}

}  // namespace

extern constinit const TbeKernels kZenTbe = kForZen<kAvx512Tbe, pick>;

}  // namespace genai_ops::cpu
