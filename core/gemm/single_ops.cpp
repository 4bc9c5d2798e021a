// The GEMM ops with one X and one W.
#include "core/gemm/gemm.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

using nb::handle;

Gemm int8(Call& call, handle xq, handle wq, int64_t split_k) {
  Tensor x = call.tensor(xq, "XQ", kInt8);
  Gemm gemm(call, std::move(x), call.tensor(wq, "WQ", kInt8));
  call.require_positive(split_k, "split_k");
  gemm.problem.parallelism.split_k = split_k;
  if (gemm.plain().group.k > INT32_MAX / (128 * 128)) {
    call.warn(gemm.w().label() + " has a K of 2^17 or more, so its int32 sums can wrap around");
  }
  return gemm;
}

void bind_rowwise(nb::module_& module) {
  const auto bind = [&](const char* op, Dtype y_dtype, Gemm& (Gemm::*form)()) {
    module.def(
        op,
        [=](handle xq, handle wq, handle x_scale, handle w_scale, handle bias, bool fast_accum) {
          Call call(op);
          Gemm gemm = Gemm::fp8(call, xq, wq);
          gemm.problem.fast_accum = fast_accum;
          return (gemm.*form)().row_scales(x_scale, w_scale).bias(bias).run(y_dtype);
        },
        GENAI_OPS_Q4, optional("bias"), fast_accum());
  };
  bind("f8f8bf16_rowwise", Dtype::bf16, &Gemm::plain);
  bind("f8f8f16_rowwise", Dtype::f16, &Gemm::plain);
  bind("f8f8bf16_rowwise_preshuffle", Dtype::bf16, &Gemm::preshuffled);
  bind("f8f8f16_rowwise_preshuffle", Dtype::f16, &Gemm::preshuffled);
}

void rowwise_out(handle xq, handle wq, handle x_scale, handle w_scale, handle output, handle bias,
                 bool fast_accum) {
  Call call("f8f8bf16_rowwise_out");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  gemm.plain().row_scales(x_scale, w_scale).bias(bias).run_into(output, "output");
}

nb::object blockwise(handle xq, handle wq, handle x_scale, handle w_scale, int64_t block_m,
                     int64_t block_n, int64_t block_k) {
  Call call("f8f8bf16_blockwise");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  call.require_positive(block_m, "block_m");
  call.require_positive(block_n, "block_n");
  call.require_positive(block_k, "block_k");
  gemm.plain().block_scales(x_scale, w_scale, {block_m, block_n, block_k}, false);
  return gemm.run(Dtype::bf16);
}

nb::object groupwise(handle xq, handle wq, handle x_scale, handle w_scale) {
  Call call("f8f8bf16_groupwise");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.plain().block_scales(x_scale, w_scale, {1, kGroupwiseSide, kGroupwiseSide}, true);
  return gemm.run(Dtype::bf16);
}

nb::object tensorwise(handle xq, handle wq, double scale, bool fast_accum) {
  Call call("f8f8bf16_tensorwise");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.scale = float(scale);
  gemm.problem.fast_accum = fast_accum;
  return gemm.plain().run(Dtype::bf16);
}

nb::object tensorwise_dynamic(handle xq, handle wq, handle scale, bool fast_accum) {
  Call call("f8f8bf16");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  return gemm.plain().tensor_scale(scale).run(Dtype::bf16);
}

nb::object integers(handle xq, handle wq, double scale, int64_t split_k) {
  Call call("i8i8bf16");
  Gemm gemm = int8(call, xq, wq, split_k);
  gemm.problem.scale = float(scale);
  return gemm.run(Dtype::bf16);
}

nb::object integers_dynamic(handle xq, handle wq, handle scale, int64_t split_k) {
  Call call("i8i8bf16_dynamic");
  return int8(call, xq, wq, split_k).tensor_scale(scale).run(Dtype::bf16);
}

nb::object weight_only(handle x_object, handle wq, handle w_scale, handle bias) {
  Call call("bf16f8bf16_rowwise");
  Tensor x = call.tensor(x_object, "X", kBf16);
  Gemm gemm(call, std::move(x), call.tensor(wq, "WQ", kFp8));
  return gemm.plain().weight_scales(w_scale).bias(bias).run(Dtype::bf16);
}

nb::object dense(handle x, handle w, handle bias) {
  Call call("bf16bf16bf16");
  Gemm gemm = Gemm::halves(call, x, w);
  call.require_dims(gemm.w(), 2, 3, "[N, K] or [B, N, K]");
  return (gemm.w().dims() == 3 ? gemm.batched() : gemm.plain()).bias(bias).run(gemm.x().dtype());
}

}  // namespace

void bind_single_gemms(nb::module_& module) {
  bind_rowwise(module);
  module.def("f8f8bf16_rowwise_out", rowwise_out, GENAI_OPS_Q4, required("output"),
             optional("bias"), fast_accum());
  module.def("f8f8bf16_blockwise", blockwise, GENAI_OPS_Q4, nb::arg("block_m") = 128,
             nb::arg("block_n") = 128, nb::arg("block_k") = 128);
  module.def("f8f8bf16_groupwise", groupwise, GENAI_OPS_Q4);
  module.def("f8f8bf16_tensorwise", tensorwise, required("XQ"), required("WQ"), nb::arg("scale"),
             fast_accum());
  module.def("f8f8bf16", tensorwise_dynamic, required("XQ"), required("WQ"), required("scale"),
             fast_accum());
  module.def("i8i8bf16", integers, required("XQ"), required("WQ"), nb::arg("scale"),
             nb::arg("split_k") = 1);
  module.def("i8i8bf16_dynamic", integers_dynamic, required("XQ"), required("WQ"),
             required("scale"), nb::arg("split_k") = 1);
  module.def("bf16f8bf16_rowwise", weight_only, required("X"), required("WQ"), required("w_scale"),
             optional("bias"));
  module.def("bf16bf16bf16", dense, required("X"), required("W"), optional("bias"));
}

}  // namespace genai_ops
