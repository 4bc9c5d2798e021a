// The operands of a mixed-input GEMM: W holds INT4, e2m1 or e4m3fn codes, with a scale for each
// short block along K. X is bf16, or holds codes whose values bf16 has room for.
#pragma once

#include "core/coding.h"
#include "core/groups.h"

namespace genai_ops {

struct MixedInputs {
  Coding x, w;
  bool x_in_int8 = false;  // X is quantized to int8, with a scale for each int8_block_of(w).
  Counts x_scale_rows{};   // Where each group's blocked scales start, if not one after another.
};

// It divides W's block, so that a sum of integers has one scale from each side.
constexpr int64_t int8_block_of(const Coding& w) {
  const uint32_t block = w.block.value | 128;
  return block & -block;
}

// A layer's scales or zero points: [N / 16, blocks, 16].
constexpr BlockScales scales_in_panels(const uint8_t* data, Dtype dtype, int64_t blocks) {
  const int64_t size = size_of(dtype);
  return {data, dtype, false, blocks * kScalePanelRows * size, size, kScalePanelRows * size};
}

// One group's X or W.
struct Operand : Coding {
  Dtype element;
  WeightLayout layout;
  Matrix codes;
  int64_t rows;

  // Four bytes of a row, as the plain layout has them: eight 4-bit codes, or four of FP8.
  GENAI_ANYWHERE uint32_t word(int64_t row, int64_t index) const {
    if (shuffle != Shuffle::none) return unshuffled_word(row, index);
    const uint8_t* const first = codes.data + layout.offset(codes.row_bytes, row, 4 * index);
    return word_at(first, layout.depth == 1 ? layout.rows : 1);
  }

 private:
  GENAI_ANYWHERE static uint32_t word_at(const uint8_t* from, int step = 1) {
    return from[0] | from[step] << 8 | from[2 * step] << 16 | uint32_t{from[3 * step]} << 24;
  }

  // Tiles of 16 rows, by 16 or 32 of K, run along N first. Rows 8 apart share their words.
  GENAI_ANYWHERE uint32_t unshuffled_word(uint64_t row, uint64_t index) const {
    uint32_t word = 0;
    if (shuffle == Shuffle::for_bf16) {
      const uint8_t* const run = codes.data + 128 * (row / 16 + rows / 16 * (index / 2));
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair =
            word_at(run + row % 8 * 16 + 4 * i) >> (index % 2 * 8 + row % 16 / 8 * 4);
        word |= ((pair & 0xF) | (pair >> 12 & 0xF0)) << 8 * i;
      }
      return word;
    }
    const uint8_t* const run = codes.data + 256 * (row / 16 + rows / 16 * (index / 4));
    for (int i = 0; i < 2; ++i) {
      const uint32_t both =
          word_at(run + row % 8 * 32 + (index % 2 * 2 + i) * 8 + index % 4 / 2 * 4);
      word |= (both >> row % 16 / 8 * 16 & 0xFFFF) << 16 * i;
    }
    // 1 to 7 are stored as 8 less their value.
    const uint32_t is_positive = 7 * (~word >> 3 & 0x11111111);
    return (word & ~is_positive) | ((0x88888888 - (word & 0x77777777)) & is_positive);
  }
};

// Where a group is. Blocked scales are padded for each group, so theirs start at `padded_start`.
struct GroupPlace {
  int64_t index;
  Span span;
  int64_t padded_start;
};

struct MixedGroup : GemmGroup {
  Operand xs, ws;
};

// One mixed-input GEMM, or the groups that a Grouping makes of it.
struct MixedGemm : GroupedGemm {
  MixedGemm(const GemmProblem& problem, const GemmGroup& group)
      : GroupedGemm(problem, group), inputs(*problem.mixed), w_layout(problem.w_layout) {}

  // What a group of this size adds to the next one's `padded_start`.
  constexpr int64_t padded_size(int64_t size) const {
    if (grouping.axis != GroupAxis::k) return round_up(size, kSwizzleRows);
    return round_up(inputs.w.block.quotient(size), kSwizzleColumns);
  }

  // The sum of the earlier groups' padded_size, unless the caller has said otherwise.
  GENAI_ANYWHERE GroupPlace place(int64_t index, Span span, int64_t sum) const {
    if (!inputs.x_scale_rows.data) return {index, span, sum};
    return {index, span, inputs.x_scale_rows.clamped(index, -1, inputs.x.scale.bytes)};
  }

  // Whether a group is whole blocks, and its scales are within their tensors.
  constexpr bool fits(const GroupPlace& at) const {
    if (at.span.size == 0 || !is_chained()) return true;
    const int64_t end = at.padded_start + padded_size(at.span.size);
    const BlockScales& x = inputs.x.scale;
    if (grouping.axis == GroupAxis::m) {
      return !x.swizzled ||
             (at.padded_start >= 0 && end * (x.panel_bytes / kSwizzleRows) <= x.bytes);
    }
    const int64_t block = inputs.w.block.value;
    return at.span.start % block == 0 && at.span.size % block == 0 &&
           end * round_up(whole.m, kSwizzleRows) <= x.bytes &&
           end * round_up(whole.n, kSwizzleRows) <= inputs.w.scale.bytes;
  }

  constexpr MixedGroup group(const GroupPlace& at) const {
    const GemmGroup part = GroupedGemm::group(at.index, at.span);
    MixedGroup result{part,
                      {inputs.x, x_dtype, kPlain, part.x, part.m},
                      {inputs.w, w_dtype, w_layout, part.w, part.n}};
    move_scales(result.xs, at), move_scales(result.ws, at);
    BlockScales& x = result.xs.scale;
    if (grouping.axis == GroupAxis::m) {
      advance(x.data, x.swizzled ? at.padded_start * (x.panel_bytes / kSwizzleRows)
                                 : at.span.start * x.row_bytes);
    }
    return result;
  }

  MixedInputs inputs;
  WeightLayout w_layout;

 private:
  constexpr void move_scales(Operand& operand, const GroupPlace& at) const {
    advance(operand.scale.data, at.index * operand.scale.step);
    advance(operand.zero.data, at.index * operand.zero.step);
    if (grouping.axis != GroupAxis::k) return;
    advance(operand.scale.data, at.padded_start * round_up(operand.rows, kSwizzleRows));
    operand.scale.panel_bytes = padded_size(at.span.size) * kSwizzleRows;
  }
};

}  // namespace genai_ops
