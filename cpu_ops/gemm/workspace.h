// Divides a GEMM's scratch space: widened rows of x for the team, and small buffers for each
// thread.
#pragma once

#include <cstdint>

#include "cpu_ops/gemm/select.h"
#include "cpu_ops/memory.h"

namespace genai_ops::cpu {

struct Buffers {
  // Shared by the team.
  Word* x;
  float* x_scales;   // For each block, [block of K][row].
  uint32_t* x_sums;  // Of each row, where widened weights have an offset.
  // This thread's own.
  uint8_t* codes;       // Quantized rows of x, on their way to being widened.
  uint8_t* unshuffled;  // Rows of a preshuffled w, in plain order.
  Word* strip;          // Widened rows of w, or of x on their way to being transposed.
  float* sums;
  float* squares;  // Sums, transposed back to rows.
  float* w_scales;
  const uint8_t** w_scale_rows;  // Each column's first scale, where they vary along K.
  float* bias;
};

class Workspace {
 public:
  Workspace(const GemmProblem& problem, const Plan& plan, const Blocking& blocking);

  Buffers for_thread(int index) const;

 private:
  // In bytes, each a whole number of cache lines.
  struct Sizes {
    int64_t x, x_scales, codes, unshuffled, strip, sums, squares, columns;

    int64_t shared() const { return x + 2 * x_scales; }
    int64_t per_thread() const { return codes + unshuffled + strip + sums + squares + 4 * columns; }
  };

  static Sizes measure(const GemmProblem& problem, const Plan& plan, const Blocking& blocking);

  Sizes sizes_;
  Scratch scratch_;
};

// A task's columns, which are whole strips already, rounded up to whole vectors too.
inline int64_t padded_columns(const Block& block, const Blocking& blocking) {
  return round_up(block.task_columns, blocking.lanes);
}

}  // namespace genai_ops::cpu
