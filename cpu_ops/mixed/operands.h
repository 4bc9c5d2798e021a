// Reads the operands of a mixed-input GEMM, however they lie.
#pragma once

#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {

// Whether the kernels can read W where it is.
bool is_in_panels(const Operand& w);

// The room that `panels_of` needs for so many rows and elements of a W that is not.
int64_t repacked_bytes(const Operand& w, int64_t rows, int64_t depth);

// `rows` of W from a multiple of kPanelRows on, over `depth` from `first_k`. Both of those are
// multiples of `step`.
struct Region {
  int64_t first_row, rows, first_k, depth, step;
};

// With no `room`, W must be in panels already.
Panels panels_of(const Kernels& kernels, const Operand& w, const Region& region, uint8_t* room);

// `depth` values of a row, from the start of a block.
void read_row(const Kernels& kernels, const Operand& x, int64_t row, int64_t depth, float* values);

}  // namespace genai_ops::cpu
