// The GEMM ops whose operands are both MXFP4, MXFP8 or NVFP4.
#include "core/gemm/mixed_gemm.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

constexpr Dtype kFp4 = Dtype::e2m1, kMxFp8 = Dtype::e4m3fn;
constexpr int64_t kMxBlock = 32, kNvBlock = 16;

Tensor mx_codes(Call& call, Handle object, const char* name, Dtype element) {
  return call.tensor(object, name, element == kFp4 ? Dtypes(kFp4Bytes) : Dtypes(&element, 1));
}

MixedInputGemm mx_operands(Call& call, Handle xq, Dtype x_element, Handle wq, Dtype w_element,
                           bool is_transposed = false) {
  Tensor x = mx_codes(call, xq, "XQ", x_element), w = mx_codes(call, wq, "WQ", w_element);
  if (is_transposed) {
    call.require_dims(x, 2, 2, "[M, K]");
    call.require_dims(w, 2, x_element == w_element ? 3 : INT64_MAX, "[K, N] or [G, K, N]");
    if (x_element != w_element) call.require_dims(w, 3, 3, "[G, K / 2, N]");
    w = call.caller().transposed(w, "WQ.mT");
  }
  return {call, std::move(x), x_element, std::move(w), w_element};
}

// A global scale selects NVFP4.
Results scale_and_run(Call& call, MixedInputGemm& gemm, Handle x_scale, Handle w_scale,
                      Handle output, Handle global_scale = {}, int64_t mx_block = kMxBlock,
                      Handle starting_rows = {}) {
  gemm.microscales(x_scale, w_scale, global_scale ? Dtype::e4m3fn : Dtype::e8m0,
                   global_scale ? kNvBlock : mx_block, starting_rows);
  if (global_scale) gemm.global_scale(call.tensor(global_scale, "global_scale", kF32));
  return gemm.run_or_fill(output, "output");
}

Results fp4(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle output,
            Handle global_scale, int64_t block) {
  if (block != kMxBlock && block != kNvBlock) {
    call.fail("mxfp4_block_size is " + std::to_string(block) + ", but must be 32 or 16");
  }
  MixedInputGemm gemm = mx_operands(call, xq, kFp4, wq, kFp4);
  gemm.plain();
  return scale_and_run(call, gemm, x_scale, w_scale, output, global_scale, block);
}

Results fp8_by_fp4(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                   Handle output) {
  MixedInputGemm gemm = mx_operands(call, xq, kMxFp8, wq, kFp4);
  gemm.plain();
  return scale_and_run(call, gemm, x_scale, w_scale, output);
}

template <Dtype kX, Dtype kW>
Results mx_grouped_mm(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                      Handle offsets, Handle output, Handle global_scale) {
  MixedInputGemm gemm = mx_operands(call, xq, kX, wq, kW, true);
  gemm.grouped_at(offsets);
  gemm.zero_unused_rows();
  return scale_and_run(call, gemm, x_scale, w_scale, output, global_scale);
}

Results fp8_grouped_mm(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                       Handle offsets, Handle output, std::optional<int64_t>) {
  return mx_grouped_mm<kMxFp8, kMxFp8>(call, xq, wq, x_scale, w_scale, offsets, output, {});
}

Results fp8_by_fp4_grouped_mm(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                              Handle offsets, Handle output) {
  return mx_grouped_mm<kMxFp8, kFp4>(call, xq, wq, x_scale, w_scale, offsets, output, {});
}

Results fp4_stacked(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                    Handle m_sizes, Handle global_scale, Handle starting_rows, bool) {
  MixedInputGemm gemm = mx_operands(call, xq, kFp4, wq, kFp4);
  gemm.stacked(m_sizes);
  return scale_and_run(call, gemm, x_scale, w_scale, {}, global_scale, kMxBlock, starting_rows);
}

}  // namespace

Ops microscaled_gemms() {
  return {{"f4f4bf16", fp4},
          {"f4f4bf16_grouped_mm", mx_grouped_mm<kFp4, kFp4>},
          {"f4f4bf16_grouped_stacked", fp4_stacked},
          {"mx8mx4bf16", fp8_by_fp4},
          {"mx8mx4bf16_grouped_mm", fp8_by_fp4_grouped_mm},
          {"mx8mx8bf16_grouped_mm", fp8_grouped_mm}};
}

}  // namespace genai_ops
