// The GEMM ops whose groups lie together in one X and one W.
#include "core/gemm/gemm.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

Results batched(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle bias,
                bool fast_accum, Handle output) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  return gemm.batched().row_scales(x_scale, w_scale).bias(bias).run_or_fill(output, "output");
}

Tensor stacked(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle m_sizes) {
  return Gemm::fp8(call, xq, wq).stacked(m_sizes).row_scales(x_scale, w_scale).run(Dtype::bf16);
}

Tensor stacked_groupwise(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                         Handle m_sizes) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  return gemm.stacked(m_sizes).stacked_groupwise_scales(x_scale, w_scale).run(Dtype::bf16);
}

Tensor dynamic(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle valid_rows,
               bool zeroing) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  return gemm.padded(valid_rows, zeroing).row_scales(x_scale, w_scale).run(Dtype::bf16);
}

Results grouped_mm(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle offsets,
                   Handle output) {
  Gemm::fp8(call, xq, wq)
      .grouped_at(offsets)
      .row_scales(x_scale, w_scale)
      .run_into(output, "output");
  return {};
}

Results stacked_bf16(Call& call, Handle x, Handle w, Handle m_sizes, Handle out,
                     std::optional<int64_t> num_sms) {
  Gemm gemm = Gemm::halves(call, x, w);
  if (num_sms) call.require_positive(*num_sms, "num_sms");
  gemm.problem.parallelism.max_units = num_sms.value_or(0);
  return gemm.stacked(m_sizes).run_or_fill(out, "out", gemm.x().dtype());
}

Tensor dynamic_bf16(Call& call, Handle x, Handle w, Handle valid_rows) {
  Gemm gemm = Gemm::halves(call, x, w);
  return gemm.padded(valid_rows, true).run(gemm.x().dtype());
}

}  // namespace

Ops grouped_gemms() {
  return {{"f8f8bf16_rowwise_batched", batched},
          {"f8f8bf16_rowwise_grouped_stacked", stacked},
          {"f8f8bf16_groupwise_grouped", stacked_groupwise},
          {"f8f8bf16_rowwise_grouped_dynamic", dynamic},
          {"f8f8bf16_rowwise_grouped_mm", grouped_mm},
          {"bf16bf16bf16_grouped_stacked", stacked_bf16},
          {"bf16bf16bf16_grouped_dynamic", dynamic_bf16}};
}

}  // namespace genai_ops
