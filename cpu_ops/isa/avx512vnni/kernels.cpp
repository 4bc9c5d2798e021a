// INT8 with AVX-512 VNNI: Cascade Lake, Zen 4 and later.
#include "cpu_ops/kernels.h"

#include "cpu_ops/isa/avx512vnni/engine.h"
#include "cpu_ops/isa/common/gemm_table.h"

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

}  // namespace

extern constinit const GemmKernels kVnniIntegers = gemm_kernels<Int8Engine, kBlocking>();
extern constinit const GemmKernels kZenVnniIntegers =
    for_zen(gemm_kernels<Int8Engine, kBlocking>());

}  // namespace genai_ops::cpu
