// Reads one weight of every expert, or of a single layer, and the activation between two of them.
#pragma once

#include "core/call.h"
#include "core/moe.h"

namespace genai_ops {

enum ProjectionPart : size_t {
  kWeight,
  kScale,
  kZeroPoint,
  kFactor,
  kOrder,
  kInputScale,
  kInputCap,
  kBias,
  kProjectionParts
};

struct ProjectionArguments {
  const char* name;
  // As python/genai_ops/ops/experts.py lists them. All but the first may be none.
  const List& parts;
  int64_t n, k;
  std::string_view recipe, layout;  // The recipe "bf16" is a plain [E, N, K].
  bool in_int8;                     // A 4-bit weight is multiplied in integers.
  bool is_stacked = true;           // Otherwise its tensors lack the dimension of the experts.
  bool sees_whole_input = false;    // Its rows are all there before any is quantized.
};

// Every projection must have as many experts as `earlier`, if there is one.
Projection read_projection(Call& call, const ProjectionArguments& given, const Projection* earlier);

Activation activation_named(Call& call, std::string_view name, double alpha,
                            std::optional<double> limit);

}  // namespace genai_ops
