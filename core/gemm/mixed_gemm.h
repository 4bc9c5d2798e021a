// Describes a mixed-input GEMM: a Gemm's form, and then what its codes stand for.
#pragma once

#include "core/gemm/gemm.h"
#include "core/mixed.h"

namespace genai_ops {

// The tensors that hold two 4-bit codes in a byte.
inline constexpr Dtype kInt4Bytes[] = {Dtype::i8, Dtype::u8};
inline constexpr Dtype kFp4Bytes[] = {Dtype::e2m1, Dtype::u8, Dtype::i8};

class MixedInputGemm : public Gemm {
 public:
  MixedInputGemm(Call& call, Tensor x, Dtype x_element, Tensor w, Dtype w_element);
  MixedInputGemm(const MixedInputGemm&) = delete;

  // [Kg, N] for each group of W, of any float type.
  void int4_scales(Handle scale, const char* scale_name, Handle zero, const char* zero_name);
  // [Kg, 8, N] for each group, from preshuffle_i4.
  void fp8_table(Handle table);
  // After the scales. As preshuffle_i4, this leaves a W plain that has a ragged edge.
  void shuffled(Shuffle shuffle);
  // e8m0 or e4m3fn for both operands, blocked. Those of MXFP4 may also be plain.
  void microscales(Handle x_scale, Handle w_scale, Dtype dtype, int64_t block,
                   Handle starting_rows = {});
  // A layer's: [N / 16, Kg, 16].
  void panel_scales(Tensor scale, Dtype dtype, std::optional<Tensor> zero_point);

  // These multiply the sums: one fp32 for each row of X, for each row of W, or for each group.
  void x_row_scales(Handle scale);
  void w_row_scales(Handle scale);
  void global_scale(Tensor scale);

  void zero_unused_rows() { grouping_->zero_rest = grouping_->axis == GroupAxis::m; }

  MixedInputs inputs;

 private:
  int64_t w_groups() const { return w_by_group_ ? grouping_->count : 1; }
  Tensor& keep(Tensor tensor) { return other_inputs_.emplace_front(std::move(tensor)); }
  void set_block(const Tensor& scale, int64_t blocks);
  void pad_groups(int64_t block);
  BlockScales group_scales(Tensor& scale, int64_t blocks) const;
  BlockScales microscale(Tensor& scale, Dtype dtype, bool is_w, bool is_plain);
  void check_groups(const Tensor* starting_rows);

  bool is_padded_ = false;
};

}  // namespace genai_ops
