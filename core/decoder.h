// The descriptors of a transformer's decoder block, on either side of its attention. Every step
// rounds to the block's dtype wherever the same code in torch would.
#pragma once

#include "core/moe.h"

namespace genai_ops {

// weight * (x / sqrt(mean(x * x) + epsilon))
struct RmsNorm {
  const uint8_t* weight;  // Null leaves the norm out.
  float epsilon;
};

// Normalizes x and projects it. Each head of the queries and keys is then normalized and rotated.
struct AttentionInputsProblem {
  int64_t batch, length, head_size;
  Dtype dtype;
  Matrix x;
  RmsNorm norm;
  Projection projections[3];  // Of the queries, keys and values. Each has one "expert".
  RmsNorm head_norms[2];
  // Feature i of a head turns with feature i + head_size / 2. Token t takes row t % angle_rows.
  Matrix cos, sin;
  int64_t angle_rows;
  uint8_t* y[3];  // [batch, heads, length, head_size]
};

// h = residual + output(attended), and y = h + down(activation(gate(norm(h))) * up(norm(h))).
struct BlockOutputProblem {
  int64_t rows, width;
  Dtype dtype;
  Matrix residual, attended, y;
  bool has_output, has_mlp;  // Either term may be left out.
  Projection output, gate_and_up[2], down;
  RmsNorm norm;
  Activation activation;
};

}  // namespace genai_ops
