// The ops of a quantized linear layer. They read its format's row.
#include <algorithm>

#include "core/formats.h"
#include "core/gemm/mixed_gemm.h"
#include "core/gemm/packing.h"
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

static_assert(std::ranges::all_of(kFormats,
                                  [](const Format& format) {
                                    return format.is_mixed() ||
                                           (format.scale == Dtype::f32 && !format.tensor_scale);
                                  }),
              "only the mixed-input GEMM takes such scales");

const Format& format_named(Call& call, std::string_view recipe, bool is_mixed) {
  const Format* const format = std::ranges::find(kFormats, recipe, &Format::name);
  if (format == std::end(kFormats)) {
    call.fail("recipe is '" + std::string(recipe) + "', which is none of nn.ALL_RECIPES");
  }
  if (format->is_mixed() != is_mixed) {
    call.fail("recipe is '" + std::string(recipe) + "', whose layers call another op");
  }
  return *format;
}

Tensor layer_input(Call& call, Handle input) {
  return call.tensor(input, "input", kFloats,
                     "; if the model casts it to weight.dtype, put the layer in skip");
}

[[noreturn]] void refuse_layout(Call& call, const WeightLayout& layout) {
  call.fail(std::string("layout is '") + layout.name + "', which is for another recipe");
}

void name_the_layer(Call& call, Dtype element) {
  call.set_name(is_fp8(element) ? "Fp8Linear" : "QuantizedLinear");
}

Gemm with_packed_weight(Call& call, Tensor x, Handle weight, Dtype element,
                        std::string_view layout_name, int64_t n, int64_t k) {
  WeightLayout layout = layout_named(layout_name);
  if (is_for_mixed_inputs(layout)) refuse_layout(call, layout);
  const Dtypes allowed = is_fp8(element) ? Dtypes(kFp8) : Dtypes(&element, 1);
  Tensor w = packed_weight(call, weight, allowed, layout, n, k);
  if (is_for_another_backend(call, layout, w.dtype(), k)) {
    if (w.count() >= kCostlyCopy) {
      call.warn(
          "weight is laid out for another back end, so each call converts it; "
          "call .to(device) on the layer once instead");
    }
    w = unpack(call, w, layout, n, k), layout = kPlain;
  }
  Gemm gemm(call, std::move(x), std::move(w));
  gemm.packed(layout, n, k);
  return gemm;
}

// For an input that the layer has quantized itself. Both scales are 2-D, and XQ has some for each
// row. `block_k` is K or more where a row has one scale.
Tensor quantized_gemm(Call& call, Handle xq, Handle weight, Handle x_scale, Handle weight_scale,
                      Handle bias, int64_t n, int64_t k, int64_t block_n, int64_t block_k,
                      Dtype out_dtype, std::string_view layout) {
  name_the_layer(call, Dtype::e4m3fn);
  const Tensor x = call.tensor(xq, "XQ", quantized_types());
  name_the_layer(call, x.dtype());
  Gemm gemm = with_packed_weight(call, x, weight, x.dtype(), layout, n, k);
  gemm.bias(bias);
  if (block_n < 1 || block_k < 1 || (block_k < k && block_k % kBlockDepthUnit)) {
    call.fail("the blocks are " + to_text(Shape{block_n, block_k}) +
              ", but their K must be a multiple of " + std::to_string(kBlockDepthUnit));
  }
  if (block_k < k && !is_fp8(x.dtype())) {
    call.fail("block_k is " + std::to_string(block_k) +
              ", but integers take one scale for all of K");
  }
  const int64_t along = std::max<int64_t>(ceil_div(k, block_k), 1);
  const auto read = [&](Tensor& scale, int64_t down) -> Scales {
    if (scale.shape() != Shape{down, along}) {
      call.fail_shape(scale, "the layer needs " + to_text(Shape{down, along}));
    }
    return {scale.data(), scale.stride_bytes(0), scale.stride_bytes(1)};
  };
  Tensor xs = call.tensor(x_scale, "x_scale", kF32),
         ws = call.tensor(weight_scale, "weight_scale", kF32);
  gemm.group.x_scale = read(xs, gemm.group.m);
  gemm.group.w_scale = read(ws, ceil_div(n, block_n));
  gemm.problem.blocks = {1, block_n, along > 1 ? block_k : 0};
  return gemm.run(call.require_dtype(out_dtype, "out_dtype", kFloats));
}

// The result has the input's dtype.
Tensor quantized_linear(Call& call, Handle input, Handle weight, Handle weight_scale, Handle bias,
                        int64_t n, int64_t k, std::string_view recipe, std::string_view layout) {
  const Format* const format = &format_named(call, recipe, false);
  name_the_layer(call, format->element);
  Tensor x = layer_input(call, input);
  const Dtype y_dtype = x.dtype();
  const bool quantizes = largest_of(format->activations) > 0;
  if (!quantizes) x = x.converted(format->activations);
  Gemm gemm = with_packed_weight(call, std::move(x), weight, format->element, layout, n, k);
  Tensor w_scale = call.tensor(weight_scale, "weight_scale", {&format->scale, 1});
  gemm.bias(bias);
  const ScaleBlock block = format->block;
  const int64_t down = block.down(n), along = block.along(k);
  if (w_scale.count() != down * along) {
    call.fail(w_scale.label() + " does not fit the " + format->name + " recipe, which needs " +
              to_text(Shape{down, along}));
  }
  gemm.group.w_scale = {w_scale.flat(), block.rows ? along * kScaleBytes : 0, kScaleBytes};
  gemm.problem.blocks = {1, std::max<int64_t>(block.rows, 1), block.depth};
  if (quantizes) gemm.problem.prologue = {&format->rule, format->activation_block};
  return gemm.run(y_dtype);
}

// `tensor_scale` multiplies every scale.
Tensor mixed_linear(Call& call, Handle input, Handle weight, Handle scale, Handle zero_point,
                    Handle tensor_scale, Handle bias, int64_t n, int64_t k, std::string_view recipe,
                    std::string_view layout_name, bool x_in_int8) {
  call.set_name("QuantizedLinear");
  const Format& format = format_named(call, recipe, true);
  const WeightLayout& layout = layout_named(layout_name);
  const bool is_4_bit = bit_width(format.element) == 4, is_int4 = format.element == Dtype::i4;
  if (layout != kPaddedRows && layout != (is_4_bit ? k16x4 : k16x1)) refuse_layout(call, layout);
  if ((x_in_int8 && !is_4_bit) || (zero_point && !is_int4)) {
    call.fail(std::string("the ") + format.name + " recipe takes no " +
              (zero_point ? "zero point" : "int8 activations"));
  }
  const Tensor x = layer_input(call, input);
  const Tensor w =
      packed_weight(call, weight, is_4_bit ? Dtypes(kBytes) : Dtypes(&format.element, 1), layout, n,
                    is_4_bit ? k / 2 : k);
  MixedInputGemm gemm(call, x.converted(Dtype::bf16), Dtype::bf16, w, format.element);
  gemm.packed(layout, n, k).bias(bias);
  const Tensor scales = call.tensor(scale, "weight_scale", is_int4 ? Dtypes(kFloats) : kBytes);
  gemm.panel_scales(scales, is_int4 ? scales.dtype() : format.scale,
                    call.optional_tensor(zero_point, "weight_zero_point", kInt8));
  if (tensor_scale) gemm.global_scale(call.tensor(tensor_scale, "weight_global_scale", kF32));
  gemm.inputs.x_in_int8 = x_in_int8;
  return gemm.run(x.dtype());
}

// The types of a layer's codes.
Dtypes packable_types() {
  static const std::vector<Dtype> types = [] {
    std::vector<Dtype> all(quantized_types().begin(), quantized_types().end());
    all.push_back(Dtype::u8);
    return all;
  }();
  return types;
}

Tensor pack_weight(Call& call, Handle weight, std::string_view name) {
  constexpr Dtype kHalvable[] = {Dtype::e4m3fn};
  const WeightLayout& layout = layout_named(name);
  return pack(call, call.tensor(weight, "weight", layout.halved ? kHalvable : packable_types()),
              layout);
}

Tensor unpack_weight(Call& call, Handle weight, std::string_view name, int64_t n, int64_t k) {
  const WeightLayout& layout = layout_named(name);
  return unpack(call, packed_weight(call, weight, packable_types(), layout, n, k), layout, n, k);
}

}  // namespace

Ops linear_ops() {
  return {{"_quantized_linear", quantized_linear},
          {"_quantized_gemm", quantized_gemm},
          {"_mixed_linear", mixed_linear},
          {"_pack_weight", pack_weight},
          {"_unpack_weight", unpack_weight}};
}

}  // namespace genai_ops
