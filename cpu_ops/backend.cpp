// The C interface of the CPU back end.
#include "core/entry.h"
#include "cpu_ops/gemm/select.h"
#include "cpu_ops/isa/instruction_sets.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops {
namespace {

// `kName` is the problem's one launch. A GEMM has none, and explains itself.
template <auto kSolve, const char* kName = nullptr, class Problem>
const char* entry(const Launch* launch, const Problem* problem) {
  return error_of([&] {
    if (const char* const name = kName; name && launch->explainer)
      return (*launch->explainer)(name);
    const cpu::Kernels& kernels = *static_cast<const cpu::Kernels*>(launch->target);
    if constexpr (requires { kSolve(kernels, *problem, *launch); }) {
      kSolve(kernels, *problem, *launch);
    } else {
      kSolve(kernels, *problem, launch->threads);
    }
  });
}

const WeightLayout& layout_for(const WeightUse& use) {
  if (use.is_mixed) return cpu::panel_layout(use.element);
  return static_cast<const cpu::Kernels*>(use.target)
      ->for_bytes(use.element)
      .layout_for(use.element);
}

constexpr char kCopy[] = "copy", kMoe[] = "moe", kAttentionInputs[] = "attention inputs",
               kBlockOutput[] = "block output";
constexpr char kPack[] = "pack", kQuantize[] = "quantize", kDequantize[] = "dequantize",
               kSiluMul[] = "silu_mul", kTbe[] = "tbe", kBucketize[] = "bucketize",
               kSort[] = "sort", kGather[] = "gather", kScatter[] = "scatter_add";

}  // namespace

const char* genai_ops_open(int32_t abi, const char* limit, Backend* backend, bool only_explains) {
  return error_of([&] {
    require_abi(abi);
    const cpu::InstructionSet& set = cpu::best_instruction_set(limit, only_explains);
    static const std::string choices =
        cpu::kBlockingChoices + (" " + std::string(cpu::kTbeChoices));
    *backend = {.target = &set.kernels,
                .target_name = set.name,
                .variant = set.variant,
                .variants = cpu::all_variants(),
                .kernels = cpu::kernel_sets(set),
                .threaded = cpu::kThreaded,
                .fp8 = Dtype::e4m3fn,
                .choices = choices.c_str(),
                .layout_for = layout_for,
                // No element can take a whole tensor's scale until all have been seen.
                .fuses = [](const Prologue& prologue) { return prologue.block.rows == 1; },
                .copy = entry<cpu::copy, kCopy>,
                .pack = entry<cpu::pack, kPack>,
                .gemm = entry<cpu::gemm>,
                .moe = entry<cpu::moe, kMoe>,
                .quantize = entry<cpu::quantize, kQuantize>,
                .microscale = entry<cpu::microscale, kQuantize>,
                .quantize_int4 = entry<cpu::quantize_int4, kQuantize>,
                .dequantize = entry<cpu::dequantize, kDequantize>,
                .silu_mul = entry<cpu::silu_mul, kSiluMul>,
                .tbe = entry<cpu::tbe, kTbe>,
                .bucketize = entry<cpu::bucketize, kBucketize>,
                .bucketized_permute = entry<cpu::bucketized_permute, kBucketize>,
                .top_k_sort = entry<cpu::top_k_sort, kSort>,
                .gather = entry<cpu::gather, kGather>,
                .scatter_add = entry<cpu::scatter_add, kScatter>,
                .attention_inputs = entry<cpu::attention_inputs, kAttentionInputs>,
                .block_output = entry<cpu::block_output, kBlockOutput>};
  });
}

}  // namespace genai_ops
