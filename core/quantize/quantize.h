// What the quantize ops share: an op fills in the rest of the problem, and then runs it.
#pragma once

#include "core/arguments.h"
#include "core/ops.h"

namespace genai_ops {

// The element types of the formats.
Dtypes quantized_types();

// The bounds keep the scale of a row of zeros a normal, finite fp32.
inline float checked_floor(const Call& call, double floor, const char* name) {
  if (floor >= 1e-30 && floor <= 1e30) return float(floor);
  call.fail(name + (" is " + to_text(floor)) + ", but must be from 1e-30 to 1e30");
}

struct Quantized {
  Tensor q, scale;

  Results tuple() const { return {Results::Form::tuple, {q.handle(), scale.handle()}}; }
  Results list() const { return {Results::Form::list, {q.handle(), scale.handle()}}; }
  // On `device`, if there is one.
  Results tuple(Caller& caller, Handle device) const;
};

// For the formats with a scale for each short block. python/genai_ops/ops/mixed_linear.py describes
// them. `caller` and `name` are the public function and its name for x, for errors.
Results microscale(Call& call, Handle x, bool to_fp4, int64_t block, int64_t rounding, bool blocked,
                   Handle global_scale, Handle m_sizes, Handle seed, std::string_view caller,
                   std::string_view name);
Results quantize_int4(Call& call, Handle x, int64_t block, Handle importance);

class Quantize {
 public:
  // `x` is seen as rows along its last dimension; a 0-D tensor is one row of one.
  Quantize(Call& call, Tensor x, Granularity granularity, ScaleRule rule);
  // With the granularity that suits `block`.
  Quantize(Call& call, Tensor x, ScaleBlock block, ScaleRule rule);

  void set_type(Dtype dtype, float largest) { problem.q_dtype = dtype, problem.largest = largest; }
  void set_type(Dtype dtype) { set_type(dtype, largest_of(dtype)); }
  void cap(Handle scale_ub);
  void round_randomly();

  // Launches the problem as it stands.
  void launch();
  // Allocates the codes and the scales first. Scales are adjacent, unless problem.scale says not.
  Quantized run(const Shape& q_shape, const Shape& scale_shape);
  // Gives scales of [blocks down, blocks along K], or without `k_major` their transpose.
  Quantized run_by_block(bool k_major = true);

  QuantizeProblem problem{};

 private:
  Call& call_;
  Tensor x_;
  std::optional<Tensor> cap_, seed_;
};

}  // namespace genai_ops
