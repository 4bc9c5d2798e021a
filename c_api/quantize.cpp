// Quantizes a weight or an input, as a recipe says.
#include "core/quantize/quantize.h"

#include "c_api/weight.h"
#include "core/microscale.h"

namespace genai_ops::c_api {
namespace {

void quantize_in_short_blocks(Call& call, const Format& format, const Tensor& x,
                              const Tensor& scales, Handle global_scale, const char* function) {
  if (format.element == Dtype::i4) {
    // The scales' shape gives the block.
    const int64_t k = x.size(-1), blocks = scales.dims() ? scales.size(-1) : 0;
    const bool divides = k && blocks && k % blocks == 0;
    quantize_int4(call, x.handle(), divides ? k / blocks : format.block.depth, {});
    return;
  }
  const bool is_fp4 = format.element == Dtype::e2m1;
  const ScaleRounding rounding = format.tensor_scale ? ScaleRounding::e4m3
                                 : is_fp4            ? ScaleRounding::even
                                                     : ScaleRounding::rceil;
  microscale(call, x.handle(), is_fp4, format.block.depth, int64_t(rounding), false, global_scale,
             {}, {}, function, "x");
}

}  // namespace
}  // namespace genai_ops::c_api

genai_ops_status genai_ops_quantize(const genai_ops_context* context,
                                    const genai_ops_launch* launch,
                                    const genai_ops_quantize_args* given) {
  using namespace genai_ops;
  using namespace genai_ops::c_api;
  const char* const function = __func__;
  return run(function, context, launch, [&](CCaller& caller, Call& call) {
    const genai_ops_quantize_args args = copy_of(given, "args");
    const Format& format = recipe_named(args.recipe);
    const std::string recipe = std::string("the ") + format.name + " recipe";
    if (args.is_input && !(largest_of(format.activations) > 0)) {
      refuse("is_input is set, but " + recipe + " does not quantize its inputs");
    }
    if (args.global_scale && !format.tensor_scale) {
      refuse("global_scale is given, but " + recipe + " has none");
    }
    const Handle global_scale = caller.optional(args.global_scale, "global_scale");
    const Dtype element = stored(format.element), scale_dtype = stored(format.scale);
    const Dtypes elements = args.is_input && is_fp8(element) ? Dtypes(kFp8) : Dtypes(&element, 1);
    const Tensor x = call.tensor(caller.argument(args.x, "x"), "", kFloats);
    const Tensor codes = call.tensor(caller.argument(args.codes, "codes"), "", elements);
    const Tensor scales =
        call.tensor(caller.argument(args.scales, "scales"), "", {&scale_dtype, 1});
    call.require_rows(x);
    caller.give_results({codes, scales});
    if (format.is_mixed()) {
      return quantize_in_short_blocks(call, format, x, scales, global_scale, function);
    }
    const ScaleBlock block = args.is_input ? format.activation_block : format.block;
    if (!args.is_input && block.rows != 1) {
      call.require_dims(x, 2, 2, "[N, K], since this recipe's scales span several rows");
    }
    Quantize quantize(call, x, block, format.rule);
    quantize.set_type(codes.dtype());
    quantize.run_by_block();
  });
}
