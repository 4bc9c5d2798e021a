// The mixed-input GEMM on any CPU.
#include "cpu_ops/isa/common/mixed_strips.h"
#include "cpu_ops/isa/generic/primitives.h"

namespace genai_ops::cpu {
namespace {

constexpr MixedBlocking kBlocking{.direct_rows = 1,
                                  .direct_limit = 2,
                                  .strip_panels = 1,
                                  .strip_words = 256,
                                  .tile_rows = Generic::kRegisters == 32 ? 4 : 2,
                                  .block_rows = 128,
                                  .block_columns = 192};

}  // namespace

extern constinit const MixedKernels kGenericMixedFloats =
    mixed_kernels<MixedFloatEngine<Generic>, kBlocking>();
extern constinit const MixedKernels kGenericMixedIntegers =
    mixed_kernels<MixedByteEngine<Generic>, kBlocking>();

}  // namespace genai_ops::cpu
