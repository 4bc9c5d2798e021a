// The quantize ops with one scale for each row.
#include <nanobind/stl/optional.h>

#include "core/ops.h"
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

using nb::handle;

nb::tuple quantize_fp8_row(handle a, handle scale_ub, handle zero_start_index_m,
                           bool /*use_triton*/, handle output_device,
                           std::optional<int64_t> align_rows_to, std::optional<double> eps_opt) {
  Call call("quantize_fp8_row");
  const Tensor x = call.tensor(a, "a", kFloats);
  call.require_rows(x);
  call.require_positive(align_rows_to.value_or(1), "align_rows_to");
  // The bounds keep the scale of a row of zeros a normal, finite fp32.
  const double floor = eps_opt.value_or(1e-12);
  if (!(floor >= 1e-30 && floor <= 1e30)) {
    call.fail("eps_opt is " + to_text(floor) + ", but must be from 1e-30 to 1e30");
  }
  Quantize quantize(call, x, Granularity::row, {false, float(floor)});
  quantize.cap(scale_ub);
  auto& by_row = quantize.problem.by_row;
  std::optional<Tensor> valid =
      call.optional_tensor(zero_start_index_m, "zero_start_index_M", kIndices);
  if (valid) {
    call.require_dims(x, 2, INT64_MAX, "[..., M, K] when zero_start_index_M is given");
    require_count(call, *valid, x, x.product(0, x.dims() - 2), "matrix");
    by_row.rows_per_matrix = x.size(-2);
    by_row.valid_rows = limited_counts(call, *valid, x, x.size(-2));
  }
  Shape q_shape = x.shape();
  q_shape.back() = by_row.q_columns = round_up(x.size(-1), align_rows_to.value_or(1));
  return quantize.run(q_shape, x.leading_shape()).tuple(output_device);
}

nb::list quantize_fp8_per_row(handle input, handle /*bs*/, handle scale_ub, handle output_dtype,
                              bool stochastic_rounding) {
  Call call("quantize_fp8_per_row");
  const Tensor x = call.tensor(input, "input", kFloats);
  call.require_rows(x);
  Quantize quantize(call, x, Granularity::row, kDividingRecipe);
  quantize.cap(scale_ub);
  if (!output_dtype.is_none()) {
    quantize.problem.q_dtype = call.dtype(output_dtype, "output_dtype", kFp8);
  }
  if (stochastic_rounding) quantize.round_randomly();
  return quantize.run(x.shape(), x.leading_shape()).list();
}

}  // namespace

void bind_row_quantizers(nb::module_& module) {
  module.def("quantize_fp8_row", quantize_fp8_row, required("a"), optional("scale_ub"),
             optional("zero_start_index_M"), nb::arg("use_triton") = true,
             optional("output_device"), optional("align_rows_to"),
             nb::arg("eps_opt").none() = double{kDividingRecipe.amax_floor});
  module.def("quantize_fp8_per_row", quantize_fp8_per_row, required("input"), optional("bs"),
             optional("scale_ub"), optional("output_dtype"),
             nb::arg("stochastic_rounding") = false);
}

}  // namespace genai_ops
