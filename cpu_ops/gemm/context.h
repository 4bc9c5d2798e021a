// What each part of one thread's work on a GEMM needs.
#pragma once

#include <algorithm>

#include "cpu_ops/gemm/workspace.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {

struct Context {
  const GemmKernels& kernels;
  const QuantizeKernels& quantize_kernels;
  const GemmProblem& problem;
  Buffers buffers;

  const Blocking& blocking() const { return kernels.blocking; }
  // As x is multiplied.
  Dtype x_dtype() const { return problem.prologue.quantize ? problem.w_dtype : problem.x_dtype; }
  // What a product of widened values must be multiplied by.
  float unit() const { return kernels.unit[x_dtype()] * kernels.unit[problem.w_dtype]; }
  int64_t strip_depth() const { return blocking().strip_words * blocking().elements_per_word; }
  // elements_per_word is 1, 2 or 4, and a division here would show in small tiles.
  int64_t words_in(int64_t depth) const {
    return round_up(depth, kStep) >> (blocking().elements_per_word / 2);
  }
  uint32_t w_offset(const Block& block) const {
    return block.kernel == MicroKernel::bands ? 0 : kernels.w_offset;
  }
  bool scales_vary_along_k(const Block& block) const {
    return problem.blocks.depth && block.group->k;
  }
};

inline Rows plain_rows(const uint8_t* data, int64_t row_bytes, Dtype dtype) {
  return {data, kPackRows * row_bytes, row_bytes, kStep * size_of(dtype)};
}

// The part of a strip that starts at element `k`, a multiple of kStep, and is at most `depth` deep.
inline Strip slice(Strip strip, int64_t k, int64_t depth) {
  strip.rows.data += k / kStep * strip.rows.step_bytes;
  strip.depth = std::min(depth, strip.depth - k);
  return strip;
}

// Widens one unit of a block's rows of x, quantizing them first if the problem asks for that, and
// records their scales. Dot kernels read x as [row][word], stream kernels as [panel][word][lane],
// tile kernels as [slice of K][panel][word][lane], and panel kernels a slice of K at a time too.
void widen_x(const Context& context, const Block& block, int64_t unit);

}  // namespace genai_ops::cpu
