// The mixed-input GEMM with AVX-512.
#include "cpu_ops/isa/avx512/primitives.h"
#include "cpu_ops/isa/common/mixed_strips.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 32 KiB L1 and a 1 MiB L2.
constexpr MixedBlocking kBlocking{.direct_rows = 4,
                                  .direct_limit = 8,
                                  .strip_panels = 4,
                                  .strip_words = 128,
                                  .tile_rows = 6,
                                  .block_rows = 258,
                                  .block_columns = 384};

}  // namespace

extern constinit const MixedKernels kAvx512MixedFloats =
    mixed_kernels<MixedFloatEngine<Avx512>, kBlocking>();
extern constinit const MixedKernels kAvx512MixedIntegers =
    mixed_kernels<MixedByteEngine<Avx512>, kBlocking>();

}  // namespace genai_ops::cpu
