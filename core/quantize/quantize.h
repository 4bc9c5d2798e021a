// What the quantize ops share: an op fills in the rest of the problem, and then runs it.
#pragma once

#include "core/arguments.h"

namespace genai_ops {

struct Quantized {
  Tensor q, scale;

  // As Python sees them, on `device` unless that is None.
  nb::tuple tuple(nb::handle device = nb::none()) const;
  nb::list list() const { return nb::list(tuple()); }
};

class Quantize {
 public:
  // `x` is seen as rows along its last dimension; a 0-D tensor is one row of one.
  Quantize(Call& call, Tensor x, Granularity granularity, Recipe recipe);

  void cap(nb::handle scale_ub);
  void round_randomly();

  // Launches the problem as it stands.
  void launch();
  // Allocates the codes and the scales first. Scales are adjacent, unless problem.scale says not.
  Quantized run(const Shape& q_shape, const Shape& scale_shape);

  QuantizeProblem problem{};

 private:
  Call& call_;
  Tensor x_;
  std::optional<Tensor> cap_, seed_;
};

// One scale for all of `x`.
Quantized quantize_whole(Call& call, const Tensor& x, Dtype q_dtype);

}  // namespace genai_ops
