// INT8 with AVX-512 VNNI: Cascade Lake, Zen 4 and later.
#include "cpu_ops/kernels.h"

#include "cpu_ops/isa/avx512vnni/engine.h"
#include "cpu_ops/isa/common/gemm_table.h"
#include "cpu_ops/isa/common/panel_kernel.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 1 MiB L2.
constexpr Blocking kBlocking{.lanes = 16,
                             .elements_per_word = 4,
                             .dot_rows = 6,
                             .dot_limit = 12,
                             .strip_rows = 12,
                             .strip_words = 256,
                             .block_rows = 256,
                             .block_columns = 384};

constexpr GemmKernels kKernels = gemm_kernels<Int8Engine, kBlocking>();
constexpr GemmKernels kInPanels = for_panels<Int8Engine, Dtype::i8>(kKernels, 512, 192);

}  // namespace

extern constinit const GemmKernels kVnniIntegers = with_panels(kKernels, kInPanels);
extern constinit const GemmKernels kZenVnniIntegers = with_panels(for_zen(kKernels), kInPanels);

}  // namespace genai_ops::cpu
