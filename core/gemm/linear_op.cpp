// The forward pass of Fp8Linear.
#include <nanobind/stl/string_view.h>

#include "core/gemm/gemm.h"
#include "core/ops.h"
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

using nb::handle;

// The result has the input's dtype.
nb::object packed_linear(handle input, handle weight, handle weight_scale, handle bias, int64_t n,
                         int64_t k, std::string_view recipe) {
  Call call("Fp8Linear");
  Tensor x = call.tensor(input, "input", kFloats,
                         "; if the model casts it to weight.dtype, put the layer in skip");
  Tensor w = call.tensor(weight, "weight", kFp8);
  Tensor w_scale = call.tensor(weight_scale, "weight_scale", kF32);
  const Dtype y_dtype = x.dtype();
  std::optional<Tensor> x_scale;
  const Recipe* fused = nullptr;
  ScaleBlocks blocks;
  int64_t down = n, along = 1;
  if (recipe == "rowwise") {
    fused = &kDividingRecipe;
  } else if (recipe == "weight-only") {
    if (y_dtype != Dtype::bf16) x = x.converted(Dtype::bf16);
  } else if (recipe == "groupwise") {
    fused = &kMultiplyingRecipe;
    blocks = {1, kGroupwiseSide, kGroupwiseSide};
    down = ceil_div(n, kGroupwiseSide), along = ceil_div(k, kGroupwiseSide);
  } else if (recipe == "tensorwise") {
    // No element can be quantized until all have been seen, so this takes a launch of its own.
    Quantized quantized = quantize_whole(call, x, w.dtype());
    x = std::move(quantized.q), x_scale = std::move(quantized.scale);
    down = 1;
  } else {
    call.fail("recipe is '" + std::string(recipe) + "', which is none of nn.RECIPES");
  }

  Gemm gemm(call, std::move(x), std::move(w));
  gemm.packed(n, k).bias(bias);
  if (w_scale.count() != down * along) {
    call.fail(w_scale.label() + " does not fit the " + std::string(recipe) +
              " recipe, which needs " + to_text(Shape{down, along}));
  }
  constexpr int64_t kBytes = sizeof(float);
  gemm.group.w_scale = {w_scale.flat(), x_scale ? 0 : along * kBytes, kBytes};
  if (x_scale) gemm.group.x_scale = {x_scale->data(), 0, 0};
  gemm.problem.blocks = blocks;
  gemm.problem.quantize_x = fused;
  return gemm.run(y_dtype);
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("_packed_linear", packed_linear, required("input"), required("weight"),
             required("weight_scale"), required("bias"), nb::arg("out_features"),
             nb::arg("in_features"), nb::arg("recipe"));
}

}  // namespace genai_ops
