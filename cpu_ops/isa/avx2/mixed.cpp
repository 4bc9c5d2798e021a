// The mixed-input GEMM with AVX2.
#include "cpu_ops/isa/avx2/primitives.h"
#include "cpu_ops/isa/common/mixed_strips.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 512 KiB L2. Bytes need more registers to multiply.
constexpr MixedBlocking kFloats{.direct_rows = 4,
                                .direct_limit = 5,
                                .strip_panels = 1,
                                .strip_words = 256,
                                .tile_rows = 6,
                                .block_rows = 192,
                                .block_columns = 256};
constexpr MixedBlocking kIntegers{.direct_rows = 4,
                                  .direct_limit = 4,
                                  .strip_panels = 1,
                                  .strip_words = 128,
                                  .tile_rows = 4,
                                  .block_rows = 256,
                                  .block_columns = 256};

}  // namespace

extern constinit const MixedKernels kAvx2MixedFloats =
    mixed_kernels<MixedFloatEngine<Avx2>, kFloats>();
extern constinit const MixedKernels kAvx2MixedIntegers =
    mixed_kernels<MixedByteEngine<Avx2>, kIntegers>();

}  // namespace genai_ops::cpu
