// The quantize ops whose scales span every row: one for the tensor, or one for each column.
#include "core/ops.h"
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

using nb::handle;

// The per-tensor op, or one half of it.
struct PerTensor : Quantize {
  PerTensor(Call& call, const Tensor& x, handle bs, bool finds_scale, bool encodes,
            Recipe recipe = kDividingRecipe)
      : Quantize(call, x, Granularity::tensor, recipe),
        batch(call.optional_tensor(bs, "bs", kIndices)) {
    problem.by_tensor = {finds_scale, encodes, {}, 0};
    if (!batch) return;
    call.require_dims(x, 2, INT64_MAX, "[B, ..., K] when bs is given");
    call.require_one_value(*batch);
    problem.by_tensor.batch = limited_counts(call, *batch, x, x.size(0));
    problem.by_tensor.rows_per_entry = x.size(0) ? x.rows() / x.size(0) : 0;
  }

  std::optional<Tensor> batch;
};

Quantized per_tensor(const char* op, Recipe recipe, handle input, handle bs, handle scale_ub,
                     bool stochastic) {
  Call call(op);
  const Tensor x = call.tensor(input, "input", kFloats);
  PerTensor quantize(call, x, bs, true, true, recipe);
  quantize.cap(scale_ub);
  if (stochastic) quantize.round_randomly();
  return quantize.run(x.shape(), {});
}

nb::list quantize_fp8_per_tensor(handle input, handle bs, handle scale_ub, bool stochastic) {
  return per_tensor("quantize_fp8_per_tensor", kDividingRecipe, input, bs, scale_ub, stochastic)
      .list();
}

nb::tuple quantize_fp8_tensor(handle input, handle bs, handle scale_ub, bool stochastic,
                              bool /*use_triton*/) {
  return per_tensor("quantize_fp8_tensor", kLowFloorDividingRecipe, input, bs, scale_ub, stochastic)
      .tuple();
}

nb::object get_scale(handle input, handle bs, handle scale_ub) {
  Call call("get_fp8_per_tensor_scale");
  PerTensor quantize(call, call.tensor(input, "input", kFloats), bs, true, false);
  quantize.cap(scale_ub);
  return quantize.run({0}, {}).scale.object();
}

nb::object fixed_scale(handle input, handle scale_object, handle /*bs*/, bool stochastic) {
  Call call("quantize_fp8_per_tensor_fixed_scale");
  const Tensor x = call.tensor(input, "input", kFloats);
  const Tensor scale = call.tensor(scale_object, "scale", kF32);
  call.require_one_value(scale);
  // NaN and infinity pass, since the op that finds the scale gives them for such input.
  if (scale.is_cpu() && read<float>(scale.data()) <= 0) {
    call.fail("scale is " + to_text(read<float>(scale.data())) + ", but must be above 0");
  }
  PerTensor quantize(call, x, nb::none(), false, true);
  if (stochastic) quantize.round_randomly();
  const Tensor q = x.new_empty(x.shape(), quantize.problem.q_dtype, "q");
  quantize.problem.q = {q.data(), q.count() ? quantize.problem.columns : 0};
  quantize.problem.scale.data = scale.data();
  quantize.launch();
  return q.object();
}

nb::list quantize_fp8_per_col(handle input, handle /*bs*/, handle scale_ub) {
  Call call("quantize_fp8_per_col");
  const Tensor x = call.tensor(input, "input", kFloats);
  call.require_dims(x, 1, INT64_MAX, "[M, ...]");
  const Shape scale_shape(x.shape().begin() + 1, x.shape().end());
  const int64_t columns = x.product(1, x.dims());
  Quantize quantize(call, x.dims() == 2 ? x : x.reshaped({x.size(0), columns}), Granularity::column,
                    kDividingRecipe);
  quantize.cap(scale_ub);
  return quantize.run(x.shape(), scale_shape).list();
}

}  // namespace

Quantized quantize_whole(Call& call, const Tensor& x, Dtype q_dtype) {
  PerTensor quantize(call, x, nb::none(), true, true);
  quantize.problem.q_dtype = q_dtype;
  return quantize.run(x.shape(), {});
}

void bind_whole_quantizers(nb::module_& module) {
  const auto input = required("input");
  const auto bs = optional("bs"), scale_ub = optional("scale_ub");
  const auto stochastic = nb::arg("stochastic_rounding") = false;
  module.def("quantize_fp8_per_tensor", quantize_fp8_per_tensor, input, bs, scale_ub, stochastic);
  module.def("quantize_fp8_tensor", quantize_fp8_tensor, input, bs, scale_ub, stochastic,
             nb::arg("use_triton") = true);
  module.def("get_fp8_per_tensor_scale", get_scale, input, bs, scale_ub);
  module.def("quantize_fp8_per_tensor_fixed_scale", fixed_scale, input, required("scale"), bs,
             nb::arg("stochatic_rounding") = false);
  module.def("quantize_fp8_per_col", quantize_fp8_per_col, input, bs, scale_ub);
}

}  // namespace genai_ops
