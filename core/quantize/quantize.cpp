#include "core/quantize/quantize.h"

#include <algorithm>

#include "core/formats.h"

namespace genai_ops {

Dtypes quantized_types() {
  static const std::vector<Dtype> types = [] {
    std::vector<Dtype> all(std::begin(kFp8), std::end(kFp8));
    for (const Format& format : kFormats) {
      if (!format.is_mixed() && !std::ranges::count(all, format.element))
        all.push_back(format.element);
    }
    return all;
  }();
  return types;
}

Results Quantized::tuple(Caller& caller, Handle device) const {
  if (!device) return tuple();
  return {Results::Form::tuple, {caller.moved(q, device), caller.moved(scale, device)}};
}

Quantize::Quantize(Call& call, Tensor x, Granularity granularity, ScaleRule rule)
    : call_(call), x_(x.dims() ? std::move(x) : x.reshaped({1})) {
  problem.granularity = granularity;
  problem.rule = rule;
  problem.rows = x_.rows();
  problem.columns = problem.by_row.q_columns = x_.size(-1);
  problem.x_dtype = x_.dtype();
  set_type(call.default_fp8());
  problem.x = x_.matrix();
  problem.scale = {nullptr, sizeof(float), sizeof(float)};
}

Quantize::Quantize(Call& call, Tensor x, ScaleBlock block, ScaleRule rule)
    : Quantize(call, std::move(x), Granularity::block, rule) {
  if (!block.depth) problem.granularity = block.rows ? Granularity::row : Granularity::tensor;
  problem.by_block = {block.rows, block.depth, false, {}, 0};
  problem.by_tensor = {true, true, {}, 0};
}

void Quantize::cap(Handle scale_ub) {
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
  call_.caller().fill_randomly(*seed_);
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

Quantized Quantize::run_by_block(bool k_major) {
  const ScaleBlock block{problem.by_block.rows, problem.by_block.columns};
  const int64_t down = block.down(problem.rows), along = block.along(problem.columns);
  (k_major ? problem.scale.row_bytes : problem.scale.depth_bytes) *= k_major ? along : down;
  return run(x_.shape(), k_major ? Shape{down, along} : Shape{along, down});
}

}  // namespace genai_ops
