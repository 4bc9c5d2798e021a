// AVX-512 with the BF16 and VBMI instructions: Zen 4, Sapphire Rapids and later.
#include "cpu_ops/kernels.h"
#include "cpu_ops/isa/avx512bf16/engine.h"
#include "cpu_ops/isa/common/gemm_table.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 1 MiB L2.
constexpr Blocking kBlocking{.lanes = 16,
                             .elements_per_word = 2,
                             .dot_rows = 6,
                             .dot_limit = 12,
                             .strip_rows = 12,
                             .strip_words = 256,
                             .block_rows = 256,
                             .block_columns = 384,
                             .leads = {.l2 = 16 << 10}};

}  // namespace

extern constinit const GemmKernels kAvx512Bf16Floats = gemm_kernels<Bf16Engine, kBlocking>();
extern constinit const GemmKernels kZenBf16Floats = for_zen(gemm_kernels<Bf16Engine, kBlocking>());

}  // namespace genai_ops::cpu
