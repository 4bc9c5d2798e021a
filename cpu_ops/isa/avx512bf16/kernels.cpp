// AVX-512 with the BF16 and VBMI instructions: Zen 4, Sapphire Rapids and later.
#include "cpu_ops/kernels.h"
#include "cpu_ops/isa/avx512bf16/engine.h"
#include "cpu_ops/isa/common/gemm_table.h"
#include "cpu_ops/isa/common/panel_kernel.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 1 MiB L2.
constexpr Blocking kBlocking{.lanes = 16,
                             .elements_per_word = 2,
                             .dot_rows = 5,
                             .dot_limit = 12,
                             .strip_rows = 12,
                             .strip_words = 256,
                             .block_rows = 256,
                             .block_columns = 384,
                             .leads = {.l2 = 16 << 10}};

constexpr GemmKernels kKernels = gemm_kernels<Bf16Engine, kBlocking>();
constexpr GemmKernels kInPanels = for_panels<Bf16Engine, Dtype::e4m3fn>(kKernels, 512, 192);

}  // namespace

extern constinit const GemmKernels kAvx512Bf16Floats = kKernels;
extern constinit const GemmKernels kZenBf16Floats = with_panels(for_zen(kKernels), kInPanels);

}  // namespace genai_ops::cpu
