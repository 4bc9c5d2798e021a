#include "core/quantize/quantize.h"

namespace genai_ops {

nb::tuple Quantized::tuple(nb::handle device) const {
  if (device.is_none()) return nb::make_tuple(q.object(), scale.object());
  return nb::make_tuple(q.object().attr("to")(device), scale.object().attr("to")(device));
}

Quantize::Quantize(Call& call, Tensor x, Granularity granularity, Recipe recipe)
    : call_(call), x_(x.dims() ? std::move(x) : x.reshaped({1})) {
  problem.granularity = granularity;
  problem.recipe = recipe;
  problem.rows = x_.rows();
  problem.columns = problem.by_row.q_columns = x_.size(-1);
  problem.x_dtype = x_.dtype();
  problem.q_dtype = call.default_fp8();
  problem.x = x_.matrix();
  problem.scale = {nullptr, sizeof(float), sizeof(float)};
}

void Quantize::cap(nb::handle scale_ub) {
  const std::optional<Tensor> given = call_.optional_tensor(scale_ub, "scale_ub", kFloats);
  if (!given) return;
  call_.require_one_value(*given);
  problem.amax_cap = cap_.emplace(given->converted(Dtype::f32)).data();
  if (cap_->is_cpu() && !(read<float>(cap_->data()) > 0)) {
    call_.fail("scale_ub is " + to_text(read<float>(cap_->data())) + ", but must be above 0");
  }
}

void Quantize::round_randomly() {
  seed_ = x_.new_empty({}, Dtype::i64, "seed");
  seed_->object().attr("random_")();  // From torch's generator, so torch.manual_seed applies.
  problem.seed = reinterpret_cast<const int64_t*>(seed_->data());
}

void Quantize::launch() { call_.launch(&Backend::quantize, problem); }

Quantized Quantize::run(const Shape& q_shape, const Shape& scale_shape) {
  Quantized result{x_.new_empty(q_shape, problem.q_dtype, x_.name()),
                   x_.new_empty(scale_shape, Dtype::f32, "scale")};
  problem.q = {result.q.data(), result.q.count() ? problem.by_row.q_columns : 0};
  problem.scale.data = result.scale.data();
  launch();
  return result;
}

}  // namespace genai_ops
