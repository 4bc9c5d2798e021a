#include "c_api/weight.h"
#include "core/moe/moe_ops.h"

namespace genai_ops::c_api {
namespace {

const genai_ops_weight& experts(const CCaller& caller, const genai_ops_weight* given,
                                const std::string& name) {
  const genai_ops_weight& weight = usable_weight(caller, given, name);
  if (!weight.is_stacked) refuse(name + " was packed from [N, K], but must be from [E, N, K]");
  return weight;
}

auto form_of(const genai_ops_weight& weight) {
  return std::tuple(weight.format, weight.n, weight.k, weight.in_int8);
}

}  // namespace
}  // namespace genai_ops::c_api

genai_ops_status genai_ops_fused_moe(const genai_ops_context* context,
                                     const genai_ops_launch* launch,
                                     const genai_ops_moe_args* given) {
  using namespace genai_ops;
  using namespace genai_ops::c_api;
  const char* const function = __func__;
  return run(function, context, launch, [&](CCaller& caller, Call& call) {
    const genai_ops_moe_args args = copy_of(given, "args");
    const Handle x = caller.argument(args.x, "x"), y = caller.argument(args.y, "y");
    const Handle ids = caller.argument(args.topk_ids, "topk_ids");
    const Handle weights = caller.argument(args.topk_weights, "topk_weights");
    const Handle mask = caller.optional(args.expert_mask, "expert_mask");
    const bool is_pair = args.gate || args.up;
    if (is_pair && args.gate_up) refuse("gate_up is given, so gate and up must be NULL");
    const auto& up = experts(caller, is_pair ? args.up : args.gate_up, is_pair ? "up" : "gate_up");
    const auto& down = experts(caller, args.down, "down");
    if (is_pair && form_of(experts(caller, args.gate, "gate")) != form_of(up)) {
      refuse("gate and up must share their size, recipe and activations");
    }
    const std::string_view activation = args.activation ? args.activation : "silu";
    const bool is_swiglu = activation == "swiglu";
    if (args.alpha && !is_swiglu)
      refuse("alpha is given, but only the activation 'swiglu' has one");
    std::optional<double> limit;
    if (args.limit || is_swiglu) limit = args.limit ? args.limit : kSwigluLimit;

    const Dtype dtype = call.tensor(x, "", kFloats).dtype();
    caller.give_results({call.tensor(y, "", {&dtype, 1}, ", as x is")});
    fused_moe(call, x, ids, weights, mask, is_pair ? args.gate->handles() : List{}, up.handles(),
              down.handles(), up.k, up.n, down.k, down.n, up.recipe(), up.layout->name, up.in_int8,
              down.recipe(), down.layout->name, down.in_int8, activation,
              args.alpha ? args.alpha : kSwigluAlpha, limit, args.weights_first, false, function);
  });
}
