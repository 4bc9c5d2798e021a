// Pools integer rows on Zen, which multiplies fp32 subnormals at full speed. A code that is alone
// in its lane is already the fp32 for its value times 2^-149, so it needs no conversion. Intel
// would take a microcode assist for each.
#pragma once

#include "cpu_ops/isa/common/subnormals.h"
#include "cpu_ops/isa/common/tbe_kernels.h"

namespace genai_ops::cpu {
namespace {

// Its sums are 2^-38 of the true ones. An fp16 scale times 2^111 is finite, and each sum is a
// multiple of 2^-62, so they round as the true ones do. Per-sample weights would undo both bounds.
template <class Isa, RowFormat kFormat>
struct SubnormalDecoder : RowDecoder<Isa, kFormat> {
  using Base = RowDecoder<Isa, kFormat>;
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using Base::Base;

  GENAI_INLINE void start(const uint8_t* row, const float*) {
    using Pairs = Vector<uint64_t, Isa::kLanes / 2>;
    constexpr uint64_t kFactors = uint64_t{power_of_two_bits(-38)} << 32 | power_of_two_bits(111);
    this->set_header(Base::read_header(row) * F32(splat<Pairs>(kFactors)));
  }

  GENAI_INLINE void add(const uint8_t* from, F32* sums) const {
    const U32 bytes = Isa::load_u8(from);
    if constexpr (Base::kBits == 8) return add_one(bytes, sums[0]);
    add_one(bytes & 0xF, sums[0]), add_one(bytes >> 4, sums[Base::kVectors - 1]);
  }

  GENAI_INLINE static void put_in_order(F32* sums) {
    GENAI_UNROLL
    for (int i = 0; i < Base::kVectors; ++i) sums[i] *= 0x1p38f;
    Base::put_in_order(sums);
  }

 protected:
  GENAI_INLINE void add_one(U32 codes, F32& sum) const {
#ifdef __AVX2__
    // AVX2 has just enough registers. GCC would move the sum to another, and then spill one.
    asm volatile("vaddps %[bias], %[sum], %[sum]\n\tvfmadd231ps %[codes], %[scale], %[sum]"
                 : [sum] "+&v"(sum)
                 : [bias] "v"(this->bias), [scale] "v"(this->scale), [codes] "v"(codes));
#else
    sum = Isa::fma(this->scale, F32(codes), sum + this->bias);
#endif
  }
};

// `kUsual` has the kernels for the bags that it leaves.
template <class Isa, RowFormat kFormat, int kDim, const TbeKernels& kUsual,
          class Decoder = SubnormalDecoder<Isa, kFormat>>
void pool_subnormals(const Bags& bags, float* sums) {
  constexpr int kShortestBag = 4;  // That repays scaling its sums.
  if (bags.weights || bags.offsets[bags.count] - bags.offsets[0] < kShortestBag * bags.count) {
    return kUsual.pool(kFormat, kDim)(bags, sums);
  }
  [[maybe_unused]] const KeepingSubnormals keeping;
  pool_fixed<Isa, kFormat, kDim, Decoder>(bags, sums);
}

// `kUsual`, but with the pooling kernels that `kPick` has, and a longer lead for wide rows.
template <const TbeKernels& kUsual, PoolKernel (*kPick)(RowFormat, int)>
constexpr TbeKernels kForZen{[](RowFormat format, int dim) {
                               const PoolKernel kernel = kPick(format, dim);
                               return kernel ? kernel : kUsual.pool(format, dim);
                             },
                             [](auto... arguments) { return kUsual.copy(arguments...); },
                             [](auto... arguments) { kUsual.finish(arguments...); }, 20};

}  // namespace
}  // namespace genai_ops::cpu
