// The GEMM ops whose groups lie together in one X and one W.
#include "core/gemm/gemm.h"
#include "core/ops.h"
#include "core/routing/routing.h"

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

Tensor stacked_with_accumulation(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                                 Handle m_sizes, bool fast_accum) {
  call.set_name("grouped_gemm_fp8_rowwise");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  return gemm.stacked(m_sizes).row_scales(x_scale, w_scale).run(Dtype::bf16);
}

Tensor stacked_groupwise(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale,
                         Handle m_sizes) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  return gemm.stacked(m_sizes).stacked_groupwise_scales(x_scale, w_scale).run(Dtype::bf16);
}

Tensor stacked_groupwise_preshuffled(Call& call, Handle xq, Handle wq, Handle x_scale,
                                     Handle w_scale, Handle m_sizes) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.stacked(m_sizes).preshuffled_weight();
  return gemm.stacked_groupwise_scales(x_scale, w_scale).run(Dtype::bf16);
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

Gemm halves_on_units(Call& call, Handle x, Handle w, std::optional<int64_t> num_sms) {
  Gemm gemm = Gemm::halves(call, x, w);
  if (num_sms) call.require_positive(*num_sms, "num_sms");
  gemm.problem.parallelism.max_units = num_sms.value_or(0);
  return gemm;
}

Results stacked_bf16(Call& call, Handle x, Handle w, Handle m_sizes, Handle out,
                     std::optional<int64_t> num_sms) {
  Gemm gemm = halves_on_units(call, x, w, num_sms);
  return gemm.stacked(m_sizes).run_or_fill(out, "out", gemm.x().dtype());
}

Tensor stacked_in_fp32(Call& call, Handle x, Handle w, Handle m_sizes, Handle bias) {
  call.set_name("grouped_gemm");
  return Gemm::halves(call, x, w).stacked(m_sizes).bias(bias).run(Dtype::f32);
}

Results input_gradient(Call& call, Handle x, Handle w, Handle m_sizes, Handle out,
                       std::optional<int64_t> num_sms) {
  Gemm gemm = halves_on_units(call, x, w, num_sms);
  return gemm.stacked(m_sizes).strided_weight().run_or_fill(out, "out", gemm.x().dtype());
}

Results weight_gradient(Call& call, Handle x, Handle w, Handle m_sizes, Handle output,
                        bool accumulates, std::optional<int64_t> num_sms) {
  Gemm gemm = halves_on_units(call, x, w, num_sms);
  gemm.stacked_along_k(m_sizes);
  if (!output && accumulates) call.fail("output is None, but output_accum needs one to add to");
  if (!output) return gemm.run(gemm.x().dtype());
  const Tensor y = accumulates ? call.tensor(output, "output", kF32, ", since output_accum is set")
                               : call.tensor(output, "output", kHalves, ", without output_accum");
  if (y.shape() != gemm.y_shape()) {
    call.fail_shape(y, "M_sizes, X and W give " + to_text(gemm.y_shape()));
  }
  if (!accumulates) return gemm.run_or_fill(output, "output", y.dtype());
  ScatterAddProblem addition{};
  addition.rows = y.rows();
  addition.x = gemm.run(Dtype::f32).matrix();
  scatter_add_into(call, y, addition, {});
  return {};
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
          {"f8f8bf16_groupwise_grouped_preshuffle", stacked_groupwise_preshuffled},
          {"f8f8bf16_rowwise_grouped_dynamic", dynamic},
          {"f8f8bf16_rowwise_grouped_mm", grouped_mm},
          {"bf16bf16bf16_grouped_stacked", stacked_bf16},
          {"_grouped_gemm_fp8_rowwise", stacked_with_accumulation},
          {"_grouped_gemm_in_fp32", stacked_in_fp32},
          {"bf16bf16bf16_grouped_grad", input_gradient},
          {"bf16bf16bf16_grouped_wgrad", weight_gradient},
          {"bf16bf16bf16_grouped_dynamic", dynamic_bf16}};
}

}  // namespace genai_ops
