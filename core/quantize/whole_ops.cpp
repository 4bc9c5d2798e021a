// The quantize ops whose scales span every row: one for the tensor, or one for each column.
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

// The per-tensor op, or one half of it.
struct PerTensor : Quantize {
  PerTensor(Call& call, const Tensor& x, Handle bs, bool finds_scale, bool encodes,
            ScaleRule rule = kDividingRule)
      : Quantize(call, x, Granularity::tensor, rule),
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

Quantized per_tensor(Call& call, ScaleRule rule, Handle input, Handle bs, Handle scale_ub,
                     bool stochastic) {
  const Tensor x = call.tensor(input, "input", kFloats);
  PerTensor quantize(call, x, bs, true, true, rule);
  quantize.cap(scale_ub);
  if (stochastic) quantize.round_randomly();
  return quantize.run(x.shape(), {});
}

Results quantize_fp8_per_tensor(Call& call, Handle input, Handle bs, Handle scale_ub,
                                bool stochastic) {
  return per_tensor(call, kDividingRule, input, bs, scale_ub, stochastic).list();
}

Results quantize_fp8_tensor(Call& call, Handle input, Handle bs, Handle scale_ub, bool stochastic,
                            bool /*use_triton*/) {
  return per_tensor(call, kLowFloorDividingRule, input, bs, scale_ub, stochastic).tuple();
}

Tensor get_scale(Call& call, Handle input, Handle bs, Handle scale_ub) {
  PerTensor quantize(call, call.tensor(input, "input", kFloats), bs, true, false);
  quantize.cap(scale_ub);
  return quantize.run({0}, {}).scale;
}

Tensor checked_scale(Call& call, Handle scale_object) {
  const Tensor scale = call.tensor(scale_object, "scale", kF32);
  call.require_one_value(scale);
  // NaN and infinity pass, since the op that finds the scale gives them for such input.
  if (scale.is_cpu() && read<float>(scale.data()) <= 0) {
    call.fail("scale is " + to_text(read<float>(scale.data())) + ", but must be above 0");
  }
  return scale;
}

// To any format's element type, or by default to the device's FP8.
Results quantize_with_scale(Call& call, Handle x_object, std::optional<Dtype> dtype,
                            Handle scale_object, bool doubles) {
  const Tensor x = call.tensor(x_object, "x", kFloats), scale = checked_scale(call, scale_object);
  PerTensor quantize(call, x, Handle{}, false, true);
  if (dtype) quantize.set_type(call.require_dtype(*dtype, "dtype", quantized_types()));
  quantize.problem.by_tensor.given_scale = scale.data();
  quantize.problem.by_tensor.given_factor = doubles ? 2 : 1;
  return quantize.run(x.shape(), {1, 1}).tuple();
}

Tensor fixed_scale(Call& call, Handle input, Handle scale_object, Handle /*bs*/, bool stochastic) {
  const Tensor x = call.tensor(input, "input", kFloats), scale = checked_scale(call, scale_object);
  PerTensor quantize(call, x, Handle{}, false, true);
  if (stochastic) quantize.round_randomly();
  const Tensor q = x.new_empty(x.shape(), quantize.problem.q_dtype, "q");
  quantize.problem.q = {q.data(), q.count() ? quantize.problem.columns : 0};
  quantize.problem.scale.data = scale.data();
  quantize.launch();
  return q;
}

Results quantize_fp8_per_col(Call& call, Handle input, Handle /*bs*/, Handle scale_ub) {
  const Tensor x = call.tensor(input, "input", kFloats);
  call.require_dims(x, 1, INT64_MAX, "[M, ...]");
  const Shape scale_shape(x.shape().begin() + 1, x.shape().end());
  const int64_t columns = x.product(1, x.dims());
  Quantize quantize(call, x.dims() == 2 ? x : x.reshaped({x.size(0), columns}), Granularity::column,
                    kDividingRule);
  quantize.cap(scale_ub);
  return quantize.run(x.shape(), scale_shape).list();
}

}  // namespace

Ops whole_quantizers() {
  return {{"quantize_fp8_per_tensor", quantize_fp8_per_tensor},
          {"quantize_fp8_tensor", quantize_fp8_tensor},
          {"get_fp8_per_tensor_scale", get_scale},
          {"quantize_fp8_per_tensor_fixed_scale", fixed_scale},
          {"quantize_fp8_per_col", quantize_fp8_per_col},
          {"_quantize_with_scale", quantize_with_scale}};
}

}  // namespace genai_ops
