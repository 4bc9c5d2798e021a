// The groups that a Split makes, worked out alike on a CPU and in a GPU kernel.
#pragma once

#include "core/problems.h"

namespace genai_ops {

// A group's share of whichever size is cut.
struct Span {
  int64_t start, size;
};

// One GEMM, or the groups that a Split makes of it.
struct SplitGemm {
  // An operand that is absent or empty stays null.
  template <class Byte>
  static constexpr void advance(Byte*& data, int64_t bytes) {
    if (data) data += bytes;
  }

  SplitGemm(const GemmProblem& problem, const GemmGroup& group)
      : whole(group),
        split(problem.split ? *problem.split
                            : Split{1, Cut::none, {}, false, false, 0, 0, 0, 0, 0, 0}),
        x_dtype(problem.x_dtype),
        w_dtype(problem.w_dtype),
        y_dtype(problem.y_dtype),
        bias_dtype(problem.bias_dtype),
        blocks(problem.blocks) {}

  // The size that is cut.
  constexpr int64_t total() const {
    return split.cut == Cut::columns ? whole.n : split.cut == Cut::depth ? whole.k : whole.m;
  }

  // Whether each group starts where the one before it ends, and not at 0.
  constexpr bool is_chained() const {
    return split.cut != Cut::none && split.cut != Cut::padded_rows;
  }

  constexpr GemmGroup group(int64_t index, Span span) const {
    GemmGroup part = whole;
    advance(part.x.data, index * split.x_step);
    advance(part.w.data, index * split.w_step);
    advance(part.y.data, index * split.y_step);
    advance(part.x_scale.data, index * split.x_scale_step);
    advance(part.w_scale.data, index * split.w_scale_step);
    advance(part.bias, index * split.bias_step);
    if (split.cut == Cut::columns) {
      part.n = span.size;
      advance(part.w.data, span.start * part.w.row_bytes);
      advance(part.w_scale.data, span.start * part.w_scale.row_bytes);
      advance(part.y.data, span.start * size_of(y_dtype));
    } else if (split.cut == Cut::depth) {
      part.k = span.size;
      advance(part.x.data, span.start * size_of(x_dtype));
      advance(part.w.data, span.start * size_of(w_dtype));
    } else if (split.cut != Cut::none) {
      part.m = span.size;
      advance(part.x.data, span.start * part.x.row_bytes);
      advance(part.y.data, span.start * part.y.row_bytes);
      advance(part.x_scale.data, span.start * blocks.along(part.k) * part.x_scale.row_bytes);
      part.x_scale.depth_bytes = span.size * part.x_scale.row_bytes;
    }
    return part;
  }

  // The rows of y from the end of a group on, as a GEMM of no depth.
  constexpr GemmGroup rest(int64_t index, Span span) const {
    const int64_t row = span.start + span.size;
    const Matrix y{whole.y.row(row) + index * split.y_step, whole.y.row_bytes};
    return {whole.m - row, whole.n, 0, {}, {}, y, {}, {}, nullptr};
  }

  GemmGroup whole;
  Split split;
  Dtype x_dtype, w_dtype, y_dtype, bias_dtype;
  ScaleBlocks blocks;
};

// Clamps group `index`, which starts at `start`, to what is left of `total`.
GENAI_ANYWHERE inline Span clamped_span(const Counts& sizes, bool cumulative, int64_t index,
                                        int64_t start, int64_t total) {
  return {start, cumulative ? sizes.clamped(index, start, total) - start
                            : sizes.clamped(index, 0, total - start)};
}

}  // namespace genai_ops
