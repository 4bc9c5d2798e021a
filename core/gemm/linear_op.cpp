// The forward pass of Fp8Linear.
#include <nanobind/stl/string_view.h>

#include "core/gemm/gemm.h"
#include "core/ops.h"
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

using nb::handle;

// For a layer that was moved to gfx942, and is called on something else.
Tensor without_halving(const Call& call, const Tensor& w) {
  if (w.count() >= kCostlyCopy) {
    call.warn(
        "weight is laid out for another back end, so each call converts it; "
        "call .to(device) on the layer once instead");
  }
  const nb::object codes = w.object().attr("view")(torch_dtype_of(Dtype::i8));
  const nb::object with_nan = codes.attr("masked_fill")(codes.attr("eq")(-128), 0x7F);
  return Tensor(with_nan.attr("view")(torch_dtype_of(Dtype::e4m3fn)), w.name());
}

// The result has the input's dtype.
nb::object packed_linear(handle input, handle weight, handle weight_scale, handle bias, int64_t n,
                         int64_t k, std::string_view recipe, bool halved) {
  Call call("Fp8Linear");
  Tensor x = call.tensor(input, "input", kFloats,
                         "; if the model casts it to weight.dtype, put the layer in skip");
  constexpr Dtype kHalved[] = {Dtype::e4m3fnuz};
  Tensor w = call.tensor(weight, "weight", halved ? Dtypes(kHalved) : Dtypes(kFp8));
  if (halved && call.backend().fp8 != Dtype::e4m3fnuz) w = without_halving(call, w), halved = false;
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
    Quantized quantized = quantize_whole(call, x, halved ? Dtype::e4m3fn : w.dtype());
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
  constexpr int64_t kFloat = sizeof(float);
  gemm.group.w_scale = {w_scale.flat(), x_scale ? 0 : along * kFloat, kFloat};
  if (x_scale) gemm.group.x_scale = {x_scale->data(), 0, 0};
  gemm.problem.blocks = blocks;
  gemm.problem.quantize_x = fused;
  gemm.problem.w_halved = halved;
  return gemm.run(y_dtype);
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("_packed_linear", packed_linear, required("input"), required("weight"),
             required("weight_scale"), required("bias"), nb::arg("out_features"),
             nb::arg("in_features"), nb::arg("recipe"), nb::arg("halved") = false);
}

}  // namespace genai_ops
