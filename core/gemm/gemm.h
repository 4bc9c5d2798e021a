// The operands of a GEMM, however an op names, scales and groups them. An op describes them step by
// step, each step checking its arguments, and then runs.
#pragma once

#include "core/arguments.h"
#include "core/ops.h"

namespace genai_ops {

class Gemm {
 public:
  Gemm(Call& call, Tensor x, Tensor w);
  // FP8 operands named XQ and WQ.
  static Gemm fp8(Call& call, Handle xq, Handle wq);
  // Operands named X and W, both bf16 or both fp16.
  static Gemm halves(Call& call, Handle x, Handle w);

  const Tensor& x() const { return x_; }
  const Tensor& w() const { return w_; }
  const Shape& y_shape() const { return y_shape_; }

  // The form comes first.
  Gemm& plain();                                            // X [..., K], W [N, K]
  Gemm& packed(const WeightLayout&, int64_t n, int64_t k);  // The same, with W as a layer holds it.
  Gemm& preshuffled();                                      // The same, with W from ck_preshuffle.
  Gemm& batched();                                          // X [G, M, K], W [G, N, K]
  Gemm& padded(Handle valid_rows, bool zero_rest);          // The same, with fewer rows in use.
  Gemm& stacked(Handle sizes);                              // X [sum of M, K], W [G, N, K]
  Gemm& grouped_at(Handle offsets);     // As torch._grouped_mm: the ranks give the axis.
  Gemm& stacked_along_k(Handle sizes);  // X [sum of M, N], W [sum of M, K]; both are transposed.

  // These two follow a form.
  Gemm& preshuffled_weight();  // Each matrix of W is from ck_preshuffle.
  Gemm& strided_weight();      // W is expected to need a copy, which then earns no warning.

  // Then the scales and the bias.
  Gemm& row_scales(Tensor x_scale, Tensor w_scale);
  Gemm& row_scales(Handle x_scale, Handle w_scale);
  Gemm& weight_scales(Handle w_scale);
  Gemm& tensor_scale(Handle scale);
  Gemm& block_scales(Handle x_scale, Handle w_scale, ScaleBlocks blocks, bool k_first);
  Gemm& stacked_groupwise_scales(Handle x_scale, Handle w_scale);
  Gemm& bias(Handle bias);

  Tensor run(Dtype y_dtype);
  // Checks a tensor of the caller's, and writes into it.
  void run_into(Handle output, const char* name, Dtype y_dtype = Dtype::bf16);
  // A torch kernel may not return its argument, so this gives None if there is a tensor to fill.
  Results run_or_fill(Handle output, const char* name, Dtype y_dtype = Dtype::bf16);

  // For ops that launch several at once: the group that writes to `y`, and the types to match.
  GemmGroup lower(Matrix y, Dtype y_dtype);

  GemmProblem problem{};
  GemmGroup group{};

 protected:
  // The last size, in elements, of which a byte may hold two.
  int64_t x_depth() const { return x_.size(-1) * (bit_width(x_element_) == 4 ? 2 : 1); }
  int64_t w_depth() const { return w_.size(-1) * (bit_width(w_element_) == 4 ? 2 : 1); }
  void set_sizes(int64_t m, int64_t n, int64_t k);
  void set_grouping(GroupAxis axis, int64_t count);
  void read_sizes(Handle sizes, const char* name);
  void pad_blocks(int64_t block_depth);
  Matrix weights();
  void run_prologue();
  void launch(Tensor& y);
  std::string w_label() const;

  Call& call_;
  Tensor x_, w_;
  Dtype x_element_ = Dtype::other, w_element_ = Dtype::other;  // If not the tensors' own types.
  std::optional<Tensor> x_scale_, w_scale_, bias_, sizes_;
  std::forward_list<Tensor> other_inputs_;
  std::optional<Grouping> grouping_;
  Shape y_shape_;
  // Whether the first dimension counts the groups.
  bool x_by_group_ = false, w_by_group_ = false, y_by_group_ = false;
};

}  // namespace genai_ops
