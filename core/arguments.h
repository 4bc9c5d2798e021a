// Checks of the scales and counts that several families of ops take. Each returns a view of the
// tensor, which it may first replace with a copy.
#pragma once

#include "core/call.h"

namespace genai_ops {

// `count` values in any shape. `needs` completes "but `scaled` needs one per ...".
void require_count(const Call& call, const Tensor& values, const Tensor& scaled, int64_t count,
                   const char* needs);

// For a tensor of the caller's that an op writes to.
void require_writable(const Call& call, const Tensor& output);

// One for each row of `scaled`, in any shape.
Scales row_scales(const Call& call, Tensor& scale, const Tensor& scaled);

// One for each block: [blocks down, blocks along K], or its transpose, or the same flattened.
Scales block_scales(const Call& call, Tensor& scale, const Tensor& scaled, int64_t block_rows,
                    int64_t block_depth, bool k_first = false);

// Each from 0 to `most`.
Counts limited_counts(Call& call, Tensor& counts, const Tensor& limiting, int64_t most);

// Sizes, or cumulative ends, of groups that share out at most `total` rows or columns of `whole`.
Counts group_sizes(Call& call, Tensor& sizes, bool cumulative, const Tensor& whole, int64_t total,
                   const char* unit);

}  // namespace genai_ops
