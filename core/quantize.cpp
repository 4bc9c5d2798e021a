// Validates the quantize ops and lowers them to their problem descriptors.
#include <nanobind/stl/optional.h>

#include <cstring>

#include "core/call.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

using nb::handle;

// Values can be checked only on the host: reading a GPU's would wait for it.
template <class T>
T host_value(const uint8_t* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

std::string to_text(double value) { return nb::repr(nb::float_(value)).c_str(); }

std::optional<Tensor> read_scale_ub(Call& call, handle object) {
  const std::optional<Tensor> given = call.optional_tensor(object, "scale_ub", kFloats);
  if (!given) return std::nullopt;
  if (given->count() != 1) call.fail(given->label() + " must hold exactly one value");
  Tensor cap = given->converted(Dtype::f32);
  if (cap.is_cpu() && !(host_value<float>(cap.data()) > 0)) {
    call.fail("scale_ub is " + to_text(host_value<float>(cap.data())) + ", but must be above 0");
  }
  return cap;
}

// For each matrix in `x`, how many of its rows hold data.
std::optional<Tensor> read_valid_rows(Call& call, handle object, const Tensor& x) {
  const std::optional<Tensor> given = call.optional_tensor(object, "zero_start_index_M", kIndices);
  if (!given) return std::nullopt;
  call.require_dims(x, 2, INT64_MAX, "[..., M, K] when zero_start_index_M is given");
  int64_t matrices = 1;
  for (int64_t dim = 0; dim < x.dims() - 2; ++dim) matrices *= x.size(dim);
  if (given->count() != matrices) {
    call.fail("zero_start_index_M has " + std::to_string(given->count()) + " values, but " +
              x.label() + " needs one per matrix (" + std::to_string(matrices) + ")");
  }
  Tensor valid = given->converted(Dtype::i64);
  const uint8_t* values = valid.flat();
  for (int64_t i = 0; valid.is_cpu() && i < matrices; ++i) {
    const int64_t rows = host_value<int64_t>(values, i);
    if (rows < 0 || rows > x.size(-2)) {
      call.fail("zero_start_index_M[" + std::to_string(i) + "] is " + std::to_string(rows) +
                ", but " + x.label() + " allows 0 to " + std::to_string(x.size(-2)));
    }
  }
  return valid;
}

// Completes `problem` from x and runs it. Returns the codes and the scales.
std::pair<nb::object, nb::object> quantize_rows(Call& call, Tensor& x, handle scale_ub,
                                                QuantizeProblem problem) {
  const std::optional<Tensor> cap = read_scale_ub(call, scale_ub);
  Shape q_shape = x.shape();
  q_shape.back() = problem.q_columns;
  Tensor q = x.new_empty(q_shape, problem.q_dtype, "q");
  const Tensor scale = x.new_empty(x.leading_shape(), Dtype::f32, "scale");
  problem.rows = x.rows();
  problem.columns = x.size(-1);
  problem.x_dtype = x.dtype();
  problem.x = x.matrix();
  problem.q = q.matrix();
  problem.scale = reinterpret_cast<float*>(scale.data());
  problem.amax_cap = cap ? cap->data() : nullptr;
  call.launch(&Backend::quantize, problem);
  return {q.object(), scale.object()};
}

nb::tuple quantize_fp8_row(handle a, handle scale_ub, handle zero_start_index_m,
                           bool /*use_triton*/, handle output_device,
                           std::optional<int64_t> align_rows_to, std::optional<double> eps_opt) {
  Call call("quantize_fp8_row");
  Tensor x = call.tensor(a, "a", kFloats);
  call.require_rows(x);
  const std::optional<Tensor> valid = read_valid_rows(call, zero_start_index_m, x);
  const int64_t alignment = align_rows_to.value_or(1);
  if (alignment < 1 || alignment > INT32_MAX) {
    call.fail("align_rows_to is " + std::to_string(alignment) + ", but must be from 1 to 2^31 - 1");
  }
  // The bounds keep the scale of a row of zeros a normal, finite fp32.
  const double floor = eps_opt.value_or(1e-12);
  if (!(floor >= 1e-30 && floor <= 1e30)) {
    call.fail("eps_opt is " + to_text(floor) + ", but must be from 1e-30 to 1e30");
  }
  QuantizeProblem problem{};
  problem.q_columns = round_up(x.size(-1), alignment);
  problem.q_dtype = Dtype::e4m3fn;
  problem.amax_floor = float(floor);
  if (valid) {
    problem.valid_rows = valid->data();
    problem.rows_per_matrix = x.size(-2);
  }
  const auto [q, scale] = quantize_rows(call, x, scale_ub, problem);
  if (output_device.is_none()) return nb::make_tuple(q, scale);
  return nb::make_tuple(q.attr("to")(output_device), scale.attr("to")(output_device));
}

nb::list quantize_fp8_per_row(handle input, handle /*bs*/, handle scale_ub, handle output_dtype,
                              bool stochastic_rounding) {
  Call call("quantize_fp8_per_row");
  Tensor x = call.tensor(input, "input", kFloats);
  call.require_rows(x);
  QuantizeProblem problem{};
  problem.q_columns = x.size(-1);
  problem.q_dtype =
      output_dtype.is_none() ? Dtype::e4m3fn : call.dtype(output_dtype, "output_dtype", kFp8);
  problem.amax_floor = kDefaultAmaxFloor;
  std::optional<Tensor> seed;
  if (stochastic_rounding) {
    seed = x.new_empty({}, Dtype::i64, "seed");
    seed->object().attr("random_")();  // From torch's generator, so torch.manual_seed applies.
    problem.seed = reinterpret_cast<const int64_t*>(seed->data());
  }
  const auto [q, scale] = quantize_rows(call, x, scale_ub, problem);
  return nb::list(nb::make_tuple(q, scale));
}

nb::object dequantize_fp8_row(handle xq, handle x_scale) {
  Call call("dequantize_fp8_row");
  Tensor q = call.tensor(xq, "xq", kFp8), scale = call.tensor(x_scale, "x_scale", kF32);
  call.require_rows(q);
  const uint8_t* scales = call.row_scales(scale, q);
  Tensor y = q.new_empty(q.shape(), Dtype::bf16, "output");
  call.launch(&Backend::dequantize, DequantizeProblem{.rows = q.rows(),
                                                      .columns = q.size(-1),
                                                      .q_dtype = q.dtype(),
                                                      .q = q.matrix(),
                                                      .y = y.matrix(),
                                                      .scale = scales});
  return y.object();
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize_fp8_row", quantize_fp8_row, required("a"), optional("scale_ub"),
             optional("zero_start_index_M"), nb::arg("use_triton") = true,
             optional("output_device"), optional("align_rows_to"),
             nb::arg("eps_opt").none() = double{kDefaultAmaxFloor});
  module.def("quantize_fp8_per_row", quantize_fp8_per_row, required("input"), optional("bs"),
             optional("scale_ub"), optional("output_dtype"),
             nb::arg("stochastic_rounding") = false);
  module.def("dequantize_fp8_row", dequantize_fp8_row, required("xq"), required("x_scale"));
}

}  // namespace genai_ops
