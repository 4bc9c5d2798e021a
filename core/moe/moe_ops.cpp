// The ops of a mixture-of-experts layer.
#include "core/moe/moe_ops.h"

#include <algorithm>

#include "core/moe/projection.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

// An op describes its routing, then its projections, and runs.
class Moe {
 public:
  Moe(Call& call, std::string_view caller, Handle x, Handle indices)
      : call_(named(call, caller)),
        x_(call.tensor(x, "x", kFloats)),
        indices_(call.tensor(indices, "topk_ids", kIndices)) {
    call.require_rows(x_);
    if (indices_.dims() != x_.dims() || indices_.leading_shape() != x_.leading_shape()) {
      std::string leading;
      for (const int64_t size : x_.leading_shape()) leading += std::to_string(size) + ", ";
      call.fail_shape(indices_, x_.label() + " needs [" + leading + "top_k]");
    }
    problem.tokens = x_.rows(), problem.top_k = indices_.size(-1), problem.dtype = x_.dtype();
    if (problem.top_k > INT32_MAX) call.fail_shape(indices_, "top_k must be below 2^31");
  }

  void require_width(int64_t k) const {
    if (x_.size(-1) != k) call_.fail_shape(x_, "the experts need [..., " + std::to_string(k) + "]");
  }

  void set_weights(Handle given) {
    Tensor weights = call_.tensor(given, "topk_weights", kFloats);
    if (weights.shape() != indices_.shape()) {
      call_.fail_shape(weights, "must match " + indices_.label());
    }
    problem.routing.weights = weights.flat(), problem.routing.weight_dtype = weights.dtype();
  }

  // After the projections.
  void set_mask(Handle given) {
    constexpr Dtype kMasks[] = {Dtype::b8, Dtype::u8, Dtype::i32, Dtype::i64};
    Tensor& mask = mask_.emplace(call_.tensor(given, "expert_mask", kMasks));
    call_.require_dims(mask, 1, 1, "[experts on all ranks]");
    Routing& routing = problem.routing;
    routing.mask = mask.flat(), routing.mask_dtype = mask.dtype();
    routing.is_compact = mask.count() != problem.experts();
    if (!routing.is_compact) return;
    call_.check_counts(mask, [this](const Tensor& on_host) {
      Routing routing = problem.routing;
      routing.mask = on_host.data();
      int64_t local = 0;
      for (int64_t i = 0; i < on_host.count(); ++i) local += routing.is_local(i);
      if (local == problem.experts()) return;
      call_.fail(on_host.label() + " marks " + std::to_string(local) +
                 " experts as local, but the weights hold " + std::to_string(problem.experts()));
    });
  }

  Tensor run(bool has_idle_index) {
    Routing& routing = problem.routing;
    routing.indices = {indices_.flat(), indices_.dtype()};
    routing.index_count = mask_ ? mask_->count() : problem.experts();
    routing.has_idle_index = has_idle_index;
    call_.check_counts(indices_, [this](const Tensor& on_host) { check_indices(on_host); });
    Shape shape = x_.shape();
    shape.back() = problem.down.weights.n;
    Tensor y = x_.new_empty(shape, x_.dtype(), "output");
    problem.x = x_.matrix(), problem.y = y.matrix();
    call_.launch(&Backend::moe, problem);
    return y;
  }

  MoeProblem problem{};

 private:
  static Call& named(Call& call, std::string_view caller) {
    call.set_name(call.kept_name(std::string(caller)));
    return call;
  }

  void check_indices(const Tensor& on_host) const {
    const Counts values{on_host.data(), on_host.dtype()};
    const int64_t count = problem.routing.index_count, top_k = problem.top_k;
    for (int64_t i = 0, end = on_host.count(); i < end; ++i) {
      if (!problem.routing.is_bad(values[i])) continue;
      call_.fail("topk_ids" + to_text(Shape{i / top_k, i % top_k}) + " is " +
                 std::to_string(values[i]) + ", but " +
                 (mask_ ? mask_->label() + " has " : "there are ") + std::to_string(count) +
                 " experts, counted from 0");
    }
  }

  Call& call_;
  Tensor x_, indices_;
  std::optional<Tensor> mask_;
};

// One step of a layer whose activation the kernels lack. Each row has one index.
Tensor expert_linear(Call& call, Handle x, Handle indices, List parts, int64_t out_features,
                     int64_t in_features, std::string_view recipe, std::string_view layout,
                     bool in_int8, std::string_view caller) {
  Moe moe(call, caller, x, indices);
  moe.require_width(in_features);
  moe.problem.down = read_projection(
      call, {"weight", parts, out_features, in_features, recipe, layout, in_int8}, nullptr);
  return moe.run(true);
}

}  // namespace

Tensor fused_moe(Call& call, Handle x, Handle indices, Handle weights, Handle mask, List gate,
                 List up, List down, int64_t in_features, int64_t up_rows, int64_t inner,
                 int64_t out_features, std::string_view up_recipe, std::string_view up_layout,
                 bool up_in_int8, std::string_view down_recipe, std::string_view down_layout,
                 bool down_in_int8, std::string_view activation, double alpha,
                 std::optional<double> limit, bool weights_first, bool has_idle_index,
                 std::string_view caller) {
  Moe moe(call, caller, x, indices);
  MoeProblem& p = moe.problem;
  moe.require_width(in_features);
  moe.set_weights(weights);
  p.routing.weights_first = weights_first;
  p.activation = activation_named(call, activation, alpha, limit);
  p.is_gated = !gate.empty() || up_rows != inner;
  if (up_rows != inner && (!gate.empty() || up_rows % 2 || up_rows / 2 != inner)) {
    call.fail("gate_up has " + std::to_string(up_rows) + " rows for each expert, but down has " +
              std::to_string(inner) + " columns, and needs as many" +
              (gate.empty() ? ", or twice as many with a gate" : ""));
  }
  const auto add_first = [&](const char* name, const List& parts) {
    const Projection* const earlier = p.first_count ? p.first : nullptr;
    p.first[p.first_count] = read_projection(
        call, {name, parts, up_rows, in_features, up_recipe, up_layout, up_in_int8}, earlier);
    ++p.first_count;
  };
  if (!gate.empty()) add_first("gate", gate);
  add_first(gate.empty() ? "gate_up" : "up", up);
  if (p.first_count == 2) {
    auto& [of_gate, of_up] = p.first;
    if (of_gate.inputs.w.block.value != of_up.inputs.w.block.value) {
      call.fail("gate and up must have groups of one size");
    }
    Dtype &first = of_gate.problem.epilogue.bias_dtype, &second = of_up.problem.epilogue.bias_dtype;
    if (of_gate.weights.bias && of_up.weights.bias && first != second) {
      call.fail("up_bias is " + call.caller().dtype_name(second) + ", but gate_bias is " +
                call.caller().dtype_name(first));
    }
    first = second = of_gate.weights.bias ? first : second;
  }
  p.down = read_projection(
      call, {"down", down, out_features, inner, down_recipe, down_layout, down_in_int8}, p.first);
  if (mask) moe.set_mask(mask);
  return moe.run(has_idle_index);
}

Ops moe_ops() { return {{"_fused_moe", fused_moe}, {"_expert_linear", expert_linear}}; }

}  // namespace genai_ops
