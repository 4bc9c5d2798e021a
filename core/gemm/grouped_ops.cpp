// The GEMM ops whose groups lie together in one X and one W.
#include <nanobind/stl/optional.h>

#include "core/gemm/gemm.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

using nb::handle;

// A torch kernel may not return its argument, so it returns None when it is given a tensor to fill.
nb::object run_or_fill(Gemm& gemm, handle output, const char* name, Dtype y_dtype = Dtype::bf16) {
  if (output.is_none()) return gemm.run(y_dtype);
  gemm.run_into(output, name, y_dtype);
  return nb::none();
}

nb::object batched(handle xq, handle wq, handle x_scale, handle w_scale, handle bias,
                   bool fast_accum, handle output) {
  Call call("f8f8bf16_rowwise_batched");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  gemm.problem.fast_accum = fast_accum;
  return run_or_fill(gemm.batched().row_scales(x_scale, w_scale).bias(bias), output, "output");
}

nb::object stacked(handle xq, handle wq, handle x_scale, handle w_scale, handle m_sizes) {
  Call call("f8f8bf16_rowwise_grouped_stacked");
  return Gemm::fp8(call, xq, wq).stacked(m_sizes).row_scales(x_scale, w_scale).run(Dtype::bf16);
}

nb::object stacked_groupwise(handle xq, handle wq, handle x_scale, handle w_scale, handle m_sizes) {
  Call call("f8f8bf16_groupwise_grouped");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  return gemm.stacked(m_sizes).stacked_groupwise_scales(x_scale, w_scale).run(Dtype::bf16);
}

nb::object dynamic(handle xq, handle wq, handle x_scale, handle w_scale, handle valid_rows,
                   bool zeroing) {
  Call call("f8f8bf16_rowwise_grouped_dynamic");
  Gemm gemm = Gemm::fp8(call, xq, wq);
  return gemm.padded(valid_rows, zeroing).row_scales(x_scale, w_scale).run(Dtype::bf16);
}

void grouped_mm(handle xq, handle wq, handle x_scale, handle w_scale, handle offsets,
                handle output) {
  Call call("f8f8bf16_rowwise_grouped_mm");
  Gemm::fp8(call, xq, wq).cut_at(offsets).row_scales(x_scale, w_scale).run_into(output, "output");
}

nb::object stacked_bf16(handle x, handle w, handle m_sizes, handle out,
                        std::optional<int64_t> num_sms) {
  Call call("bf16bf16bf16_grouped_stacked");
  Gemm gemm = Gemm::halves(call, x, w);
  if (num_sms) call.require_positive(*num_sms, "num_sms");
  gemm.problem.parallelism.max_units = num_sms.value_or(0);
  return run_or_fill(gemm.stacked(m_sizes), out, "out", gemm.x().dtype());
}

nb::object dynamic_bf16(handle x, handle w, handle valid_rows) {
  Call call("bf16bf16bf16_grouped_dynamic");
  Gemm gemm = Gemm::halves(call, x, w);
  return gemm.padded(valid_rows, true).run(gemm.x().dtype());
}

}  // namespace

void bind_grouped_gemms(nb::module_& module) {
  module.def("f8f8bf16_rowwise_batched", batched, GENAI_OPS_Q4, optional("bias"), fast_accum(),
             optional("output"));
  module.def("f8f8bf16_rowwise_grouped_stacked", stacked, GENAI_OPS_Q4, required("M_sizes"));
  module.def("f8f8bf16_groupwise_grouped", stacked_groupwise, GENAI_OPS_Q4, required("M_sizes"));
  module.def("f8f8bf16_rowwise_grouped_dynamic", dynamic, GENAI_OPS_Q4,
             required("zero_start_index_M"), nb::arg("zeroing_output_tensor") = true);
  module.def("f8f8bf16_rowwise_grouped_mm", grouped_mm, GENAI_OPS_Q4, required("offsets"),
             required("output"));
  module.def("bf16bf16bf16_grouped_stacked", stacked_bf16, required("X"), required("W"),
             required("M_sizes"), optional("out"), optional("num_sms"));
  module.def("bf16bf16bf16_grouped_dynamic", dynamic_bf16, required("X"), required("W"),
             required("zero_start_index_M"));
}

}  // namespace genai_ops
