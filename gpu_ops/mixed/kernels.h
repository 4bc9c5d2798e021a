// Our own kernels for a mixed-input GEMM, which every GPU runs.
#pragma once

#include "core/mixed.h"
#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

// A block of the skinny kernel takes this many rows of X, a "band", and as many of W.
inline constexpr int kBandRows = 16;

// What a kernel needs to find groups whose sizes are on the device. Without those, both are null.
struct GroupTable {
  struct Band {
    int32_t group, index;  // The group is -1 for a band that none needs.
  };

  constexpr GroupPlace place(int64_t index) const {
    return places ? places[index] : GroupPlace{index, {}, 0};
  }

  const GroupPlace* places;  // A group that does not fit is made empty, and flagged.
  const Band* bands;         // For groups along M.
  int64_t band_count;
};

GroupTable build_group_table(const Queue& queue, const MixedGemm& gemm);

// Whether rows start at multiples of 16 bytes.
inline bool is_aligned(const Matrix& matrix, int64_t step = 0) {
  return (reinterpret_cast<intptr_t>(matrix.data) | matrix.row_bytes | step) % 16 == 0;
}
inline bool has_aligned_rows(const MixedGemm& gemm) {
  const bool starts_anywhere =
      gemm.grouping.axis == GroupAxis::k && bytes_of(gemm.w_dtype, gemm.inputs.w.block.value) % 16;
  return !gemm.w_layout.is_tiled() && gemm.inputs.w.shuffle == Shuffle::none && !starts_anywhere &&
         is_aligned(gemm.whole.w, gemm.grouping.w_step);
}

// These write bf16 to `to`, where each group lies as it does in the operand, or `step` bytes on.
void widen_x(const Queue& queue, const MixedGemm& gemm, const GroupTable& table, Matrix to,
             int64_t step);
void widen_w(const Queue& queue, const MixedGemm& gemm, const GroupTable& table, Span rows,
             Matrix to, int64_t step);

// X must be bf16, and aligned. It reads W in place, once for each band.
void skinny_mixed_gemm(const Queue& queue, const MixedGemm& gemm, const GroupTable& table);

}  // namespace genai_ops::gpu
