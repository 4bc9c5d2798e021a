// INT8 and INT4 pooling on Zen 1 to 3.
#include "cpu_ops/isa/avx2/primitives.h"
#include "cpu_ops/isa/common/subnormal_pooling.h"

namespace genai_ops::cpu {

extern const TbeKernels kAvx2Tbe;

namespace {

template <RowFormat kFormat, const auto& kWidths>
PoolKernel of_width(int dim) {
  return kernel_for_width<kWidths>(dim, []<int kDim>() -> PoolKernel {
    if constexpr (kDim >= RowDecoder<Avx2, kFormat>::kElements) {
      return pool_subnormals<Avx2, kFormat, kDim, kAvx2Tbe>;
    }
    return nullptr;
  });
}

PoolKernel pick(RowFormat format, int dim) {
  if (format == RowFormat::i8) return of_width<RowFormat::i8, kCommonWidths>(dim);
  return format == RowFormat::i4 ? of_width<RowFormat::i4, kInt4Widths>(dim) : nullptr;
}

}  // namespace

extern constinit const TbeKernels kZenAvx2Tbe = kForZen<kAvx2Tbe, pick>;

}  // namespace genai_ops::cpu
