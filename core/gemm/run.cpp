// Lowers a described GEMM to a GemmProblem, and launches it.
#include <utility>

#include "core/gemm/gemm.h"
#include "core/quantize/quantize.h"

namespace genai_ops {

Matrix Gemm::weights() {
  const bool plain = !problem.w_layout.is_tiled();
  if (w_.count() >= kCostlyCopy && (plain ? !w_.as_matrix(w_by_group_) : !w_.is_contiguous())) {
    call_.warn(w_.label() + " is not contiguous" + (plain ? " along K" : "") +
               ", so each call copies it; call .contiguous() on it once instead");
  }
  if (plain) return w_.matrix(w_by_group_);
  return {w_.flat(), problem.w_layout.row_bytes(problem.w_dtype, group.k)};
}

// As a launch of its own.
void Gemm::run_prologue() {
  const auto [rule, block] = std::exchange(problem.prologue, {});
  // e4m3fnuz's values up to 224 are e4m3fn's, halved, so this rounds as every other device does.
  const float largest =
      problem.w_layout.halved ? largest_of(Dtype::e4m3fn) / 2 : largest_of(w_.dtype());
  Quantize quantize(call_, x_, block, *rule);
  quantize.set_type(w_.dtype(), largest);
  const bool by_group = grouping_ && block.depth;
  if (by_group) {
    quantize.problem.by_block = {1, block.depth, true, grouping_->sizes, grouping_->count};
  }
  const Quantized result = quantize.run_by_block();
  x_ = result.q;
  const int64_t row_step = by_group ? 1 : block.rows ? block.along(group.k) : 0;
  group.x_scale = {result.scale.data(), row_step * kScaleBytes, kScaleBytes};
}

GemmGroup Gemm::lower(Matrix y, Dtype y_dtype) {
  if (!problem.mixed && w_.dtype() == Dtype::i8 && group.k > INT32_MAX / (128 * 128)) {
    call_.warn(w_label() + " has a K of 2^17 or more, so its int32 sums can wrap around");
  }
  if (problem.prologue.quantize && !call_.backend().fuses(problem.prologue)) run_prologue();
  problem.x_dtype = problem.mixed ? x_element_ : x_.dtype();
  problem.w_dtype = problem.mixed ? w_element_ : w_.dtype();
  problem.epilogue.y_dtype = y_dtype;
  problem.epilogue.bias_dtype = bias_ ? bias_->dtype() : Dtype::f32;
  group.x = x_.matrix(x_by_group_);
  group.w = weights();
  group.y = y;
  return group;
}

// `y` is a matrix already, and overlaps no input.
void Gemm::launch(Tensor& y) {
  lower(y.matrix(y_by_group_), y.dtype());
  if (x_by_group_) grouping_->x_step = x_.stride_bytes(0);
  if (w_by_group_) grouping_->w_step = w_.stride_bytes(0);
  if (y_by_group_) grouping_->y_step = y.stride_bytes(0);
  problem.groups = &group;
  problem.group_count = y.count() > 0;
  problem.grouping = grouping_ && y.count() > 0 ? &*grouping_ : nullptr;
  call_.launch(&Backend::gemm, problem);
}

Tensor Gemm::run(Dtype y_dtype) {
  Tensor y = x_.new_empty(y_shape_, y_dtype, "output");
  launch(y);
  return y;
}

void Gemm::run_into(Handle output, const char* name, Dtype y_dtype) {
  Tensor y = call_.tensor(output, name, {&y_dtype, 1});
  if (y.shape() != y_shape_) {
    call_.fail_shape(y, x_.label() + " and " + w_.label() + " give " + to_text(y_shape_));
  }
  require_writable(call_, y);
  Caller& caller = call_.caller();
  if (grouping_) grouping_->zero_rest = false;
  bool aliased = y.may_overlap(x_) || y.may_overlap(w_);
  for (const auto* input : {&x_scale_, &w_scale_, &bias_, &sizes_}) {
    aliased |= *input && y.may_overlap(**input);
  }
  for (const Tensor& input : other_inputs_) aliased |= y.may_overlap(input);
  if (aliased || !y.as_matrix(y_by_group_)) {
    Tensor stand_in = y.new_empty(y_shape_, y_dtype, name);
    if (sizes_) caller.copy(stand_in, y);  // The groups may not cover it all.
    launch(stand_in);
    caller.copy(y, stand_in);
  } else {
    launch(y);
  }
  caller.mark_written(y);
}

Results Gemm::run_or_fill(Handle output, const char* name, Dtype y_dtype) {
  if (!output) return run(y_dtype);
  run_into(output, name, y_dtype);
  return {};
}

}  // namespace genai_ops
