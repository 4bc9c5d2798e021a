// The mixed-input GEMM with pairs of bf16.
#include "cpu_ops/isa/avx512bf16/mixed_engine.h"
#include "cpu_ops/isa/common/mixed_strips.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 32 KiB L1 and a 1 MiB L2.
constexpr MixedBlocking kBlocking{.direct_rows = 4,
                                  .direct_limit = 12,
                                  .strip_panels = 4,
                                  .strip_words = 128,
                                  .tile_rows = 6,
                                  .block_rows = 258,
                                  .block_columns = 384};

}  // namespace

extern constinit const MixedKernels kAvx512Bf16MixedFloats =
    mixed_kernels<MixedBf16Engine, kBlocking>();

}  // namespace genai_ops::cpu
