// The GEMM ops whose W is INT4.
#include "core/gemm/mixed_gemm.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

MixedInputGemm int4_operands(Call& call, Handle x_object, bool is_fp8, Handle w,
                             const char* w_name) {
  Tensor x = is_fp8 ? call.tensor(x_object, "XQ", kFp8) : call.tensor(x_object, "X", kBf16);
  const Dtype element = x.dtype();
  return {call, std::move(x), element, call.tensor(w, w_name, kInt4Bytes), Dtype::i4};
}

template <bool kShuffled>
Tensor int4_dense(Call& call, Handle x, Handle w, Handle scale, Handle zero) {
  MixedInputGemm gemm = int4_operands(call, x, false, w, "W");
  gemm.plain();
  gemm.int4_scales(scale, "w_scale_group", zero, "w_zero_group");
  if (kShuffled) gemm.shuffled(Shuffle::for_bf16);
  return gemm.run(Dtype::bf16);
}

template <bool kShuffled>
Tensor int4_batched(Call& call, Handle x, Handle w, Handle scale, Handle zero) {
  MixedInputGemm gemm = int4_operands(call, x, false, w, "WQ");
  gemm.batched();
  gemm.int4_scales(scale, "w_scale", zero, "w_zp");
  if (kShuffled) gemm.shuffled(Shuffle::for_bf16);
  return gemm.run(Dtype::bf16);
}

Tensor int4_grouped(Call& call, Handle x, Handle w, Handle scale, Handle zero, Handle m_sizes) {
  MixedInputGemm gemm = int4_operands(call, x, false, w, "WQ");
  gemm.stacked(m_sizes);
  gemm.int4_scales(scale, "w_scale_group", zero, "w_zero_group");
  gemm.shuffled(Shuffle::for_bf16);
  return gemm.run(Dtype::bf16);
}

Tensor fp8_rowwise(Call& call, Handle xq, Handle w, Handle x_scale, Handle scale, Handle zero) {
  MixedInputGemm gemm = int4_operands(call, xq, true, w, "WQ");
  gemm.plain();
  gemm.x_row_scales(x_scale);
  gemm.int4_scales(scale, "w_scale", zero, "w_zp");
  return gemm.run(Dtype::bf16);
}

// With no `m_sizes`, there is one group.
Tensor fp8_grouped(Call& call, Handle xq, Handle w, Handle x_scale, Handle w_scale, Handle table,
                   Handle m_sizes) {
  MixedInputGemm gemm = int4_operands(call, xq, true, w, "WQ");
  m_sizes ? gemm.stacked(m_sizes) : gemm.plain();
  gemm.x_row_scales(x_scale);
  gemm.w_row_scales(w_scale);
  gemm.fp8_table(table);
  gemm.shuffled(Shuffle::for_fp8);
  return gemm.run(Dtype::bf16);
}

Tensor fp8_shuffled(Call& call, Handle xq, Handle w, Handle x_scale, Handle w_scale, Handle table) {
  return fp8_grouped(call, xq, w, x_scale, w_scale, table, {});
}

}  // namespace

Ops int4_gemms() {
  return {{"bf16i4bf16_rowwise", int4_dense<false>},
          {"bf16i4bf16_shuffled", int4_dense<true>},
          {"bf16i4bf16_rowwise_batched", int4_batched<false>},
          {"bf16i4bf16_shuffled_batched", int4_batched<true>},
          {"bf16i4bf16_shuffled_grouped", int4_grouped},
          {"f8i4bf16_rowwise", fp8_rowwise},
          {"f8i4bf16_shuffled", fp8_shuffled},
          {"f8i4bf16_shuffled_grouped", fp8_grouped}};
}

}  // namespace genai_ops
