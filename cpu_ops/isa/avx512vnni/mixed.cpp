// The mixed-input GEMM in integers, with VNNI.
#include "cpu_ops/isa/avx512vnni/mixed_engine.h"
#include "cpu_ops/isa/common/mixed_strips.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 32 KiB L1 and a 1 MiB L2.
constexpr MixedBlocking kBlocking{.direct_rows = 4,
                                  .direct_limit = 20,
                                  .strip_panels = 4,
                                  .strip_words = 64,
                                  .tile_rows = 6,
                                  .block_rows = 516,
                                  .block_columns = 256};

}  // namespace

extern constinit const MixedKernels kVnniMixedIntegers =
    mixed_kernels<MixedVnniEngine, kBlocking>();

}  // namespace genai_ops::cpu
