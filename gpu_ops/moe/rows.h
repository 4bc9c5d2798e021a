// The kernels around a mixture's GEMMs.
#pragma once

#include "gpu_ops/moe/moe.h"

namespace genai_ops::gpu {

// Rows in the workspace are padded with zeros to a multiple of this many elements.
inline constexpr int64_t kMoeRowUnit = 16;

// The X of one projection.
struct PreparedRows {
  ExpertPrologue prologue;
  // That of the codes; or bf16, which then holds their values. Codes of e4m3fnuz are halved.
  Dtype stored;
  int32_t depth;       // Of a block that shares a scale, or 0 for the row.
  int32_t int8_block;  // If not 0, bf16 values are rounded to int8 in such blocks.
  Matrix rows;
  uint8_t* scales;
};

struct PrepareWork {
  Routing routing;
  PairPlaces places;
  int32_t pairs, top_k, k;
  // A row for each token; or to activate, one for each pair, where the sort has put it.
  Matrix source;
  Dtype dtype;
  bool activates, is_gated;
  Activation activation;
  PreparedRows outputs[2];
  int32_t output_count;
};

void prepare_rows(const Queue& queue, const PrepareWork& work);

struct SumWork {
  Routing routing;
  const int32_t* rows;
  int32_t tokens, top_k;
  int64_t width;
  Matrix results, y;
  Dtype y_dtype;
};

void sum_results(const Queue& queue, const SumWork& work);

}  // namespace genai_ops::gpu
