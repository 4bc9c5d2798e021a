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

Tensor held_weight(Call& call, handle weight, bool& halved) {
  constexpr Dtype kHalved[] = {Dtype::e4m3fnuz};
  Tensor w = call.tensor(weight, "weight", halved ? Dtypes(kHalved) : Dtypes(kFp8));
  if (halved && call.backend().fp8 != Dtype::e4m3fnuz) w = without_halving(call, w), halved = false;
  return w;
}

// For an input that the layer has quantized itself. Both scales are 2-D, and XQ has some for each
// row. `block_k` is K or more where a row has one scale.
nb::object packed_gemm(handle xq, handle weight, handle x_scale, handle weight_scale, handle bias,
                       int64_t n, int64_t k, int64_t block_n, int64_t block_k, handle out_dtype,
                       bool halved) {
  Call call("Fp8Linear");
  Tensor x = call.tensor(xq, "XQ", kFp8);
  Gemm gemm(call, std::move(x), held_weight(call, weight, halved));
  gemm.packed(n, k).bias(bias);
  if (block_n < 1 || block_k < 1 || (block_k < k && block_k % kPackDepth)) {
    call.fail("the blocks are " + to_text(Shape{block_n, block_k}) +
              ", but their K must be a multiple of " + std::to_string(kPackDepth));
  }
  const int64_t along = std::max<int64_t>(ceil_div(k, block_k), 1);
  const auto read = [&](Tensor& scale, int64_t down) -> Scales {
    if (scale.shape() != Shape{down, along}) {
      call.fail_shape(scale, "the layer needs " + to_text(Shape{down, along}));
    }
    return {scale.flat(), along * int64_t{sizeof(float)}, sizeof(float)};
  };
  Tensor xs = call.tensor(x_scale, "x_scale", kF32),
         ws = call.tensor(weight_scale, "weight_scale", kF32);
  gemm.group.x_scale = read(xs, gemm.group.m);
  gemm.group.w_scale = read(ws, ceil_div(n, block_n));
  gemm.problem.blocks = {1, block_n, along > 1 ? block_k : 0};
  gemm.problem.w_halved = halved;
  return gemm.run(call.dtype(out_dtype, "out_dtype", kFloats));
}

// The result has the input's dtype.
nb::object packed_linear(handle input, handle weight, handle weight_scale, handle bias, int64_t n,
                         int64_t k, std::string_view recipe, bool halved) {
  Call call("Fp8Linear");
  Tensor x = call.tensor(input, "input", kFloats,
                         "; if the model casts it to weight.dtype, put the layer in skip");
  Tensor w = held_weight(call, weight, halved);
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
  module.def("_packed_gemm", packed_gemm, required("XQ"), required("weight"), required("x_scale"),
             required("weight_scale"), required("bias"), nb::arg("out_features"),
             nb::arg("in_features"), nb::arg("block_n"), nb::arg("block_k"), required("out_dtype"),
             nb::arg("halved"));
}

}  // namespace genai_ops
