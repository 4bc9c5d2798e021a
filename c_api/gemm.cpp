// The GEMM of a packed weight, dense or grouped.
#include "core/gemm/gemm.h"

#include "c_api/weight.h"

namespace genai_ops::c_api {
namespace {

class WeightGemm : public Gemm {
 public:
  WeightGemm(Call& call, Tensor x, const genai_ops_weight& weight, Handle group_sizes)
      : Gemm(call, std::move(x), part(call, weight, kWeight)), format_(weight.format) {
    const Projection& packed = weight.projection;
    problem = packed.problem, group = packed.weights;
    if (packed.is_mixed) {
      problem.mixed = &packed.inputs;
      x_element_ = Dtype::bf16, w_element_ = format_->element;
    }
    if (weight.parts[kBias]) bias_ = part(call, weight, kBias);
    call.require_rows(x_);
    if (x_.size(-1) != weight.k) {
      call.fail_shape(x_, "weight needs [..., " + std::to_string(weight.k) + "]");
    }
    group.m = x_.rows();
    y_shape_ = x_.shape(), y_shape_.back() = weight.n;
    if (weight.is_stacked != bool(group_sizes)) {
      call.fail(group_sizes ? "group_sizes is given, but weight is [N, K], with no groups"
                            : "group_sizes is NULL, but weight is [G, N, K]");
    }
    if (group_sizes) group_rows(packed.grouping, group_sizes);
  }

  void take_floats() {
    if (format_ && largest_of(format_->activations) > 0) {
      problem.prologue = {&format_->rule, format_->activation_block};
    } else {
      x_ = x_.converted(Dtype::bf16);
    }
  }

  void take_codes(Handle scales) {
    if (grouping_ && problem.blocks.depth) {
      call_.fail("x_scales is given, but a grouped GEMM of this recipe quantizes x itself");
    }
    Tensor& scale = x_scale_.emplace(call_.tensor(scales, "", kF32));
    if (problem.blocks.depth) {
      group.x_scale = genai_ops::block_scales(call_, scale, x_, 1, problem.blocks.depth);
    } else if (scale.count() == 1 && !grouping_) {
      group.x_scale = {scale.data(), 0, 0};
    } else {
      group.x_scale = genai_ops::row_scales(call_, scale, x_);
    }
  }

 private:
  static Tensor part(Call& call, const genai_ops_weight& weight, ProjectionPart which) {
    return call.caller().tensor(weight.parts[which]->handle(), "");
  }

  void group_rows(const Grouping& of_the_weight, Handle sizes) {
    call_.require_dims(x_, 2, 2, "[M, K] when group_sizes is given");
    grouping_ = of_the_weight, w_by_group_ = true;
    sizes_ = call_.tensor(sizes, "", kIndices);
    if (sizes_->shape() != Shape{grouping_->count}) {
      call_.fail_shape(*sizes_, "weight needs " + to_text(Shape{grouping_->count}));
    }
    grouping_->sizes = group_sizes(call_, *sizes_, false, x_, group.m, "rows");
  }

  const Format* format_;
};

Dtypes input_codes(const genai_ops_weight& weight) {
  if (!weight.format || weight.format->is_mixed()) {
    refuse(std::string("x_scales is given, but the ") + weight.recipe() + " recipe takes floats");
  }
  return is_fp8(weight.format->element) ? Dtypes(kFp8) : kInt8;
}

}  // namespace
}  // namespace genai_ops::c_api

genai_ops_status genai_ops_gemm(const genai_ops_context* context, const genai_ops_launch* launch,
                                const genai_ops_gemm_args* given) {
  using namespace genai_ops;
  using namespace genai_ops::c_api;
  return run(__func__, context, launch, [&](CCaller& caller, Call& call) {
    const genai_ops_gemm_args args = copy_of(given, "args");
    const Handle x = caller.argument(args.x, "x"), y = caller.argument(args.y, "y");
    const Handle x_scales = caller.optional(args.x_scales, "x_scales");
    const Handle group_sizes = caller.optional(args.group_sizes, "group_sizes");
    const genai_ops_weight& weight = usable_weight(caller, args.weight, "weight");
    const Tensor input = x_scales
                             ? call.tensor(x, "", input_codes(weight), ", since x_scales is given")
                             : call.tensor(x, "", kFloats, ", since x_scales is NULL");
    WeightGemm gemm(call, input, weight, group_sizes);
    const Tensor output = call.tensor(y, "", kFloats);
    if (output.shape() != gemm.y_shape())
      call.fail_shape(output, "must be " + to_text(gemm.y_shape()));
    caller.require_apart(output);
    x_scales ? gemm.take_codes(x_scales) : gemm.take_floats();
    gemm.run_into(y, "y", output.dtype());
  });
}
