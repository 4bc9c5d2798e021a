// Lowers a described GEMM to a GemmProblem, and launches it.
#include "core/gemm/gemm.h"

namespace genai_ops {

Matrix Gemm::weights() {
  const bool plain = problem.w_layout == WeightLayout::plain;
  if (w_.count() >= kCostlyCopy && (plain ? !w_.as_matrix(w_by_group_) : !w_.is_contiguous())) {
    call_.warn(w_.label() + " is not contiguous" + (plain ? " along K" : "") +
               ", so each call copies it; call .contiguous() on it once instead");
  }
  return plain ? w_.matrix(w_by_group_) : Matrix{w_.flat(), 0};
}

GemmGroup Gemm::lower(Matrix y, Dtype y_dtype) {
  problem.x_dtype = x_.dtype();
  problem.w_dtype = w_.dtype();
  problem.y_dtype = y_dtype;
  problem.bias_dtype = bias_ ? bias_->dtype() : Dtype::f32;
  group.x = x_.matrix(x_by_group_);
  group.w = weights();
  group.y = y;
  return group;
}

// `y` is a matrix already, and overlaps no input.
void Gemm::launch(Tensor& y) {
  lower(y.matrix(y_by_group_), y.dtype());
  if (x_by_group_) split_->x_step = x_.stride_bytes(0);
  if (w_by_group_) split_->w_step = w_.stride_bytes(0);
  if (y_by_group_) split_->y_step = y.stride_bytes(0);
  problem.groups = &group;
  problem.group_count = y.count() > 0;
  problem.split = split_ && y.count() > 0 ? &*split_ : nullptr;
  call_.launch(&Backend::gemm, problem);
}

nb::object Gemm::run(Dtype y_dtype) {
  Tensor y = x_.new_empty(y_shape_, y_dtype, "output");
  launch(y);
  return y.object();
}

void Gemm::run_into(nb::handle output, const char* name, Dtype y_dtype) {
  Tensor y = call_.tensor(output, name, {&y_dtype, 1});
  if (y.shape() != y_shape_) {
    call_.fail_shape(y, x_.label() + " and " + w_.label() + " give " + to_text(y_shape_));
  }
  if (y.overlaps_itself()) {
    call_.fail(name + std::string(" has elements that share memory, as an expanded tensor does"));
  }
  if (nb::cast<bool>(output.attr("requires_grad")) &&
      nb::cast<bool>(nb::module_::import_("torch").attr("is_grad_enabled")())) {
    call_.fail(name + std::string(" requires a gradient, which writing to it would make wrong"));
  }
  if (split_) split_->zero_rest = false;
  bool aliased = y.may_overlap(x_) || y.may_overlap(w_);
  for (const auto* input : {&x_scale_, &w_scale_, &bias_, &sizes_}) {
    aliased |= *input && y.may_overlap(**input);
  }
  if (aliased || !y.as_matrix(y_by_group_)) {
    Tensor stand_in = y.new_empty(y_shape_, y_dtype, name);
    if (sizes_) stand_in.object().attr("copy_")(output);  // The groups may not cover it all.
    launch(stand_in);
    output.attr("copy_")(stand_in.object());
  } else {
    launch(y);
    // Lets autograd notice if a tensor that it saved has been overwritten.
    nb::module_::import_("torch.autograd.graph").attr("increment_version")(output);
  }
}

}  // namespace genai_ops
