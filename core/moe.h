// The descriptor of a mixture-of-experts layer. A "pair" is one of a token's top_k choices, and is
// numbered token * top_k + choice. Each product, and the activation, is rounded to bf16.
#pragma once

#include "core/activation.h"
#include "core/mixed.h"

namespace genai_ops {

struct Routing {
  // Whether the expert of a valid index is held here.
  GENAI_ANYWHERE bool is_local(int64_t index) const {
    if (!mask) return true;
    return size_of(mask_dtype) == 1 ? mask[index] : Counts{mask, mask_dtype}[index];
  }
  constexpr bool is_valid(int64_t index) const { return index >= 0 && index < index_count; }
  // A back end skips the pair of a bad index, and flags it.
  constexpr bool is_bad(int64_t index) const {
    return !is_valid(index) && !(has_idle_index && index == index_count);
  }

  Counts indices;  // The expert of each pair.
  int64_t index_count;
  bool has_idle_index;     // `index_count` stands for no expert, as in transformers.
  const uint8_t* weights;  // One for each pair, or null for 1.
  Dtype weight_dtype;
  bool weights_first;   // A weight multiplies the expert's input, and not its result.
  const uint8_t* mask;  // One value for each index, or null.
  Dtype mask_dtype;
  bool is_compact;  // The projections hold only the local experts, in order.
};

// What is done to a row before an expert's weight multiplies it.
struct ExpertPrologue {
  constexpr bool quantizes() const { return dtype != Dtype::bf16; }
  constexpr bool operator==(const ExpertPrologue& other) const {
    return fixed_scales == other.fixed_scales && cap == other.cap && orders == other.orders;
  }

  Dtype dtype;  // bf16, or that of the weight's codes.
  ScaleRule rule;
  const uint8_t* fixed_scales;  // One fp32 for each expert, in place of the rule.
  const uint8_t* cap;           // One fp32.
  const uint8_t* orders;        // int32 [experts, K]: the input feature of each column.
};

// One weight of every expert.
struct Projection {
  // A GEMM whose groups along M are the experts. Each row of x has blocks.along(K) scales, if any.
  MixedGemm gemm(Matrix x, uint8_t* x_scales, Matrix y, int64_t rows, Counts sizes = {}) const {
    Grouping own = grouping;
    own.sizes = sizes;
    GemmProblem all = problem;
    all.grouping = &own, all.mixed = &inputs;
    GemmGroup whole = weights;
    whole.m = rows, whole.x = x, whole.y = y;
    if (prologue.quantizes()) whole.x_scale = {x_scales, kScaleBytes, 0};
    return {all, whole};
  }

  GemmProblem problem;  // It has only the types, the layout and the blocks.
  GemmGroup weights;    // The first expert's. It has no x and no y.
  Grouping grouping;    // It has no sizes.
  bool is_mixed;
  MixedInputs inputs;
  ExpertPrologue prologue;
};

// y[token] = the sum over its pairs of weight * down(activation(gate(x), up(x)))
struct MoeProblem {
  constexpr int64_t experts() const { return down.grouping.count; }
  constexpr int64_t inner() const { return down.weights.k; }
  // Of the first projections' results, which lie side by side.
  constexpr int64_t first_width() const { return !first_count ? 0 : inner() * (1 + is_gated); }

  int64_t tokens, top_k;
  Dtype dtype;  // Of x and y.
  Matrix x, y;
  Routing routing;
  // The gate and `up`, which share their format; or both as one; or `up` alone. With none, `down`
  // multiplies x.
  Projection first[2];
  int32_t first_count;
  bool is_gated;
  Activation activation;
  Projection down;
};

}  // namespace genai_ops
