// Validates the GEMM ops and lowers them to a GemmProblem.
#include "core/call.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

using nb::handle;

// The operands of y = x . w^T + bias, however an op names and scales them.
struct Gemm {
  Call& call;
  Tensor& x;
  Tensor& w;
  std::optional<Tensor> bias;
  int64_t n, k;
  bool batched = false;
  GemmProblem problem{};
  const uint8_t* x_scale = nullptr;
  const uint8_t* w_scale = nullptr;

  Shape y_shape() const {
    Shape shape = x.shape();
    shape.back() = n;
    return shape;
  }

  nb::object run(Dtype y_dtype) {
    Tensor y = x.new_empty(y_shape(), y_dtype, "output");
    run_into(y);
    return y.object();
  }

  // `y` is a matrix already, and overlaps no input.
  void run_into(Tensor& y) {
    const int64_t first_dim = batched ? 1 : 0;
    const GemmGroup first{.m = batched ? x.size(1) : x.rows(),
                          .n = n,
                          .k = k,
                          .x = x.matrix(first_dim),
                          .w = weights(first_dim),
                          .y = y.matrix(first_dim),
                          .x_scale = x_scale,
                          .w_scale = w_scale,
                          .bias = bias ? bias->matrix().data : nullptr};
    std::vector<GemmGroup> groups(y.count() == 0 ? 0 : batched ? x.size(0) : 1, first);
    for (size_t i = 1; i < groups.size(); ++i) {
      if (k > 0) groups[i].x.data += i * x.stride_bytes(0);
      if (k > 0) groups[i].w.data += i * w.stride_bytes(0);
      groups[i].y.data += i * y.stride_bytes(0);
      if (bias && bias->dims() == 2) groups[i].bias += i * bias->stride_bytes(0);
    }
    problem.x_dtype = x.dtype();
    problem.w_dtype = w.dtype();
    problem.y_dtype = y.dtype();
    problem.bias_dtype = bias ? bias->dtype() : Dtype::f32;
    problem.groups = groups.data();
    problem.group_count = int64_t(groups.size());
    call.launch(&Backend::gemm, problem);
  }

  Matrix weights(int64_t first_dim) {
    if (problem.w_packed) return {w.flat(), 0};
    constexpr int64_t kCostlyCopy = 1 << 20;
    if (w.count() >= kCostlyCopy && !w.as_matrix(first_dim)) {
      call.warn(w.label() + " is not contiguous along K, so each call copies it; call " +
                ".contiguous() on it once instead");
    }
    return w.matrix(first_dim);
  }
};

// Checks x and the bias against a weight of n x k.
Gemm describe(Call& call, Tensor& x, Tensor& w, int64_t n, int64_t k, handle bias, bool batched) {
  call.require_rows(x);
  const auto weight = [&] { return w.name() + (" " + to_text(batched ? w.shape() : Shape{n, k})); };
  if (x.size(-1) != k) call.fail(x.label() + " and " + weight() + " differ in their last size, K");
  Gemm gemm{call, x, w, call.optional_tensor(bias, "bias", kFloats), n, k, batched};
  if (gemm.bias && gemm.bias->shape() != Shape{n} &&
      !(batched && gemm.bias->shape() == Shape{w.size(0), n})) {
    call.fail("bias has shape " + to_text(gemm.bias->shape()) + ", but " + weight() + " needs " +
              to_text(Shape{n}) + (batched ? " or " + to_text(Shape{w.size(0), n}) : ""));
  }
  return gemm;
}

Gemm describe(Call& call, Tensor& x, Tensor& w, handle bias) {
  call.require_dims(w, 2, 2, "[N, K]");
  return describe(call, x, w, w.size(0), w.size(1), bias, false);
}

// The arguments that the FP8 rowwise ops share.
struct Rowwise {
  Call call;
  Tensor x, w, x_scale, w_scale;
  Gemm gemm;

  Rowwise(const char* op, handle xq, handle wq, handle x_scales, handle w_scales, handle bias,
          bool fast_accum)
      : call(op),
        x(call.tensor(xq, "XQ", kFp8)),
        w(call.tensor(wq, "WQ", kFp8)),
        x_scale(call.tensor(x_scales, "x_scale", kF32)),
        w_scale(call.tensor(w_scales, "w_scale", kF32)),
        gemm(describe(call, x, w, bias)) {
    gemm.x_scale = call.row_scales(x_scale, x);
    gemm.w_scale = call.row_scales(w_scale, w);
    gemm.problem.fast_accum = fast_accum;
  }
};

void rowwise_out(handle xq, handle wq, handle x_scale, handle w_scale, handle output, handle bias,
                 bool fast_accum) {
  Rowwise op("f8f8bf16_rowwise_out", xq, wq, x_scale, w_scale, bias, fast_accum);
  Tensor y = op.call.tensor(output, "output", kBf16);
  if (y.shape() != op.gemm.y_shape()) {
    op.call.fail("output has shape " + to_text(y.shape()) + ", but " + op.x.label() + " and " +
                 op.w.label() + " give " + to_text(op.gemm.y_shape()));
  }
  if (y.overlaps_itself()) {
    op.call.fail("output has elements that share memory, as an expanded tensor does");
  }
  const bool aliased = y.may_overlap(op.x) || y.may_overlap(op.w) || y.may_overlap(op.x_scale) ||
                       y.may_overlap(op.w_scale) || (op.gemm.bias && y.may_overlap(*op.gemm.bias));
  if (aliased || !y.as_matrix()) {
    output.attr("copy_")(op.gemm.run(Dtype::bf16));
  } else {
    op.gemm.run_into(y);
    // Lets autograd notice if a tensor that it saved has been overwritten.
    nb::module_::import_("torch.autograd.graph").attr("increment_version")(output);
  }
}

nb::object weight_only(handle x_object, handle wq, handle w_scales, handle bias) {
  Call call("bf16f8bf16_rowwise");
  Tensor x = call.tensor(x_object, "X", kBf16), w = call.tensor(wq, "WQ", kFp8);
  Tensor w_scale = call.tensor(w_scales, "w_scale", kF32);
  Gemm gemm = describe(call, x, w, bias);
  gemm.w_scale = call.row_scales(w_scale, w);
  return gemm.run(Dtype::bf16);
}

nb::object dense(handle x_object, handle w_object, handle bias) {
  Call call("bf16bf16bf16");
  Tensor x = call.tensor(x_object, "X", kBf16), w = call.tensor(w_object, "W", kBf16);
  call.require_dims(w, 2, 3, "[N, K] or [B, N, K]");
  const bool batched = w.dims() == 3;
  if (batched && (x.dims() != 3 || x.size(0) != w.size(0))) {
    call.fail("X has shape " + to_text(x.shape()) + ", but " + w.label() + " needs [" +
              std::to_string(w.size(0)) + ", M, K]");
  }
  return describe(call, x, w, w.size(-2), w.size(-1), bias, batched).run(Dtype::bf16);
}

// The forward pass of Fp8Linear. The result has the input's dtype.
nb::object packed_linear(handle input, handle weight, handle weight_scale, handle bias, int64_t n,
                         int64_t k, bool quantize_input) {
  Call call("Fp8Linear");
  Tensor x = call.tensor(input, "input", kFloats,
                         "; if the model casts it to weight.dtype, put the layer in skip");
  Tensor w = call.tensor(weight, "weight", kFp8);
  Tensor w_scale = call.tensor(weight_scale, "weight_scale", kF32);
  const Shape packed{ceil_div(n, kPackRows), ceil_div(k, kPackDepth), kPackRows, kPackDepth};
  if (n < 0 || k < 0 || w.shape() != packed) {
    call.fail(w.label() + " is not the packed form of " + to_text(Shape{n, k}));
  }
  if (w_scale.count() != n) {
    call.fail(w_scale.label() + " needs one value per output feature (" + std::to_string(n) + ")");
  }
  const Dtype y_dtype = x.dtype();
  if (!quantize_input && y_dtype != Dtype::bf16) x = x.converted(Dtype::bf16);
  Gemm gemm = describe(call, x, w, n, k, bias, false);
  gemm.w_scale = w_scale.flat();
  gemm.problem.w_packed = true;
  gemm.problem.quantize_x = quantize_input;
  gemm.problem.fast_accum = true;
  return gemm.run(y_dtype);
}

}  // namespace

void bind_gemm(nb::module_& module) {
  const auto bind_rowwise = [&](const char* op, Dtype y_dtype) {
    module.def(
        op,
        [=](handle xq, handle wq, handle x_scale, handle w_scale, handle bias, bool fast_accum) {
          return Rowwise(op, xq, wq, x_scale, w_scale, bias, fast_accum).gemm.run(y_dtype);
        },
        required("XQ"), required("WQ"), required("x_scale"), required("w_scale"), optional("bias"),
        nb::arg("use_fast_accum") = true);
  };
  bind_rowwise("f8f8bf16_rowwise", Dtype::bf16);
  bind_rowwise("f8f8f16_rowwise", Dtype::f16);
  module.def("f8f8bf16_rowwise_out", rowwise_out, required("XQ"), required("WQ"),
             required("x_scale"), required("w_scale"), required("output"), optional("bias"),
             nb::arg("use_fast_accum") = true);
  module.def("bf16f8bf16_rowwise", weight_only, required("X"), required("WQ"), required("w_scale"),
             optional("bias"));
  module.def("bf16bf16bf16", dense, required("X"), required("W"), optional("bias"));
  module.def("_packed_linear", packed_linear, required("input"), required("weight"),
             required("weight_scale"), required("bias"), nb::arg("out_features"),
             nb::arg("in_features"), nb::arg("quantize_input"));
}

}  // namespace genai_ops
