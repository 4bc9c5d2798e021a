// The GEMM ops with one X and one W.
#include <algorithm>

#include "core/gemm/gemm.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

Gemm int8(Call& call, Handle xq, Handle wq, int64_t split_k) {
  Tensor x = call.tensor(xq, "XQ", kInt8);
  Gemm gemm(call, std::move(x), call.tensor(wq, "WQ", kInt8));
  call.require_positive(split_k, "split_k");
  gemm.plain();
  // Each slice takes a workspace of the result's size, and so large a result fills any GPU.
  constexpr int64_t kMostSums = 1 << 26;
  const int64_t most =
      kMostSums / std::max<int64_t>(gemm.group.m, 1) / std::max<int64_t>(gemm.group.n, 1);
  gemm.problem.parallelism.split_k = std::clamp<int64_t>(most, 1, split_k);
  return gemm;
}

template <Dtype kResult, Gemm& (Gemm::*kForm)()>
Tensor rowwise(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle bias,
               bool fast_accum) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  return (gemm.*kForm)().row_scales(x_scale, w_scale).bias(bias).run(kResult);
}

Results rowwise_out(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, Handle output,
                    Handle bias, bool fast_accum) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  gemm.plain().row_scales(x_scale, w_scale).bias(bias).run_into(output, "output");
  return {};
}

Tensor blockwise(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale, int64_t block_m,
                 int64_t block_n, int64_t block_k) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  call.require_positive(block_m, "block_m");
  call.require_positive(block_n, "block_n");
  call.require_positive(block_k, "block_k");
  gemm.plain().block_scales(x_scale, w_scale, {block_m, block_n, block_k}, false);
  return gemm.run(Dtype::bf16);
}

Tensor groupwise(Call& call, Handle xq, Handle wq, Handle x_scale, Handle w_scale) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.plain().block_scales(x_scale, w_scale, {1, kGroupwiseSide, kGroupwiseSide}, true);
  return gemm.run(Dtype::bf16);
}

Tensor tensorwise(Call& call, Handle xq, Handle wq, double scale, bool fast_accum) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.epilogue.scale = float(scale);
  gemm.problem.fast_accum = fast_accum;
  return gemm.plain().run(Dtype::bf16);
}

Tensor tensorwise_dynamic(Call& call, Handle xq, Handle wq, Handle scale, bool fast_accum) {
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  return gemm.plain().tensor_scale(scale).run(Dtype::bf16);
}

Tensor integers(Call& call, Handle xq, Handle wq, double scale, int64_t split_k) {
  Gemm gemm = int8(call, xq, wq, split_k);
  gemm.problem.epilogue.scale = float(scale);
  return gemm.run(Dtype::bf16);
}

Tensor integers_dynamic(Call& call, Handle xq, Handle wq, Handle scale, int64_t split_k) {
  return int8(call, xq, wq, split_k).tensor_scale(scale).run(Dtype::bf16);
}

Tensor weight_only(Call& call, Handle x_object, Handle wq, Handle w_scale, Handle bias) {
  Tensor x = call.tensor(x_object, "X", kBf16);
  Gemm gemm(call, std::move(x), call.tensor(wq, "WQ", kFp8));
  return gemm.plain().weight_scales(w_scale).bias(bias).run(Dtype::bf16);
}

Tensor dense(Call& call, Handle x, Handle w, Handle bias) {
  Gemm gemm = Gemm::halves(call, x, w);
  call.require_dims(gemm.w(), 2, 3, "[N, K] or [B, N, K]");
  return (gemm.w().dims() == 3 ? gemm.batched() : gemm.plain()).bias(bias).run(gemm.x().dtype());
}

}  // namespace

Ops single_gemms() {
  return {{"f8f8bf16_rowwise", rowwise<Dtype::bf16, &Gemm::plain>},
          {"f8f8f16_rowwise", rowwise<Dtype::f16, &Gemm::plain>},
          {"f8f8bf16_rowwise_preshuffle", rowwise<Dtype::bf16, &Gemm::preshuffled>},
          {"f8f8f16_rowwise_preshuffle", rowwise<Dtype::f16, &Gemm::preshuffled>},
          {"f8f8bf16_rowwise_out", rowwise_out},
          {"f8f8bf16_blockwise", blockwise},
          {"f8f8bf16_groupwise", groupwise},
          {"f8f8bf16_tensorwise", tensorwise},
          {"f8f8bf16", tensorwise_dynamic},
          {"i8i8bf16", integers},
          {"i8i8bf16_dynamic", integers_dynamic},
          {"bf16f8bf16_rowwise", weight_only},
          {"bf16bf16bf16", dense}};
}

}  // namespace genai_ops
