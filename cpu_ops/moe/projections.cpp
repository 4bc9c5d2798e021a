#include "cpu_ops/moe/projections.h"

#include <tuple>

#include "cpu_ops/memory.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/quantize/encoder.h"

namespace genai_ops::cpu {
namespace {

bool take_the_same_input(const Projection& a, const Projection& b) {
  const auto form_of = [](const Projection& each) {
    const ExpertPrologue& prologue = each.prologue;
    return std::tuple(prologue.dtype, prologue.rule.multiplies, prologue.rule.amax_floor,
                      each.problem.blocks.depth);
  };
  return a.prologue == b.prologue && form_of(a) == form_of(b);
}

bool share_a_problem(const Projection& a, const Projection& b) {
  const auto form_of = [](const Projection& each) {
    const GemmProblem& p = each.problem;
    return std::tuple(each.is_mixed, each.inputs.x_in_int8, p.x_dtype, p.w_dtype, p.w_layout,
                      p.blocks.w_rows, p.blocks.depth, p.epilogue.bias_dtype);
  };
  return form_of(a) == form_of(b);
}

void prepare(const QuantizeKernels& kernels, const Projection& projection,
             const ProjectionInput& to, const GroupPlace& place, int64_t index, uint8_t* values,
             Dtype dtype, uint8_t* spare) {
  const ExpertPrologue& prologue = projection.prologue;
  const int64_t k = projection.weights.k, expert = place.index;
  const Span span = place.span;
  uint8_t* const row = to.rows.row(index);
  if (!prologue.quantizes()) {
    kernels.multiply_row[dtype][Dtype::bf16](values, 1, prologue.orders ? spare : row, k);
    const Counts orders{prologue.orders, Dtype::i32};
    for (int64_t i = 0; prologue.orders && i < k; ++i) {
      write(row, i, read<uint16_t>(spare, orders.clamped(expert * k + i, 0, k - 1)));
    }
    return;
  }
  const ScaleBlocks& blocks = projection.problem.blocks;
  const auto set_scale = [&](int64_t block, float scale) {
    write(to.scales, span.start * blocks.along(k) + block * span.size + index - span.start, scale);
  };
  const Tile tile{{values, 0}, {row, 0}, 1, k, 0};
  const int64_t whole = std::max<int64_t>(k, 1);
  const Encoder encoder(kernels, dtype, prologue.dtype,
                        prologue.fixed_scales ? kDividingRule : prologue.rule,
                        largest_of(prologue.dtype), prologue.cap);
  if (!prologue.fixed_scales) {
    return encoder.quantize(tile, blocks.depth ? blocks.depth : whole, set_scale);
  }
  const float scale = read<float>(prologue.fixed_scales, expert);
  float amax = 0;
  encoder.scan(tile, whole, &amax), encoder.encode(tile, whole, &amax, &scale);
  for (int64_t block = 0; block < blocks.along(k); ++block) set_scale(block, scale);
}

void multiply(const Kernels& kernels, const Projection& like, const std::vector<MixedGroup>& groups,
              const Launch& launch) {
  GemmProblem problem = like.problem;
  if (like.is_mixed) {
    problem.mixed = &like.inputs;
    return mixed_gemm(kernels, problem, groups, launch);
  }
  const std::vector<GemmGroup> plain(groups.begin(), groups.end());
  problem.groups = plain.data(), problem.group_count = plain.size();
  gemm(kernels, problem, launch);
}

}  // namespace

Matrix Arena::take(int64_t rows, int64_t row_bytes) {
  const Matrix matrix{base_ ? base_ + bytes_ : nullptr, round_up(row_bytes, kCacheLine)};
  bytes_ += rows * matrix.row_bytes + kCacheLine;
  return matrix;
}

void Arena::take_inputs(std::span<const Projection> projections, int64_t rows,
                        ProjectionInput* inputs) {
  for (size_t i = 0; i < projections.size(); ++i) {
    const Projection& each = projections[i];
    const int64_t k = each.weights.k;
    deepest_ = std::max(deepest_, k);
    if (i && take_the_same_input(each, projections[i - 1])) {
      inputs[i] = inputs[i - 1];
    } else {
      inputs[i] = {take(rows, bytes_of(each.prologue.dtype, k)),
                   take(1, rows * each.problem.blocks.along(k) * kScaleBytes).data};
    }
  }
}

Matrix Arena::take_spare_rows(int threads, int64_t longest) {
  return take(2 * threads, kScaleBytes * std::max(deepest_, longest) + kThreadGapBytes);
}

void prepare_row(const QuantizeKernels& kernels, std::span<const Projection> projections,
                 const ProjectionInput* inputs, const GroupPlace& place, int64_t index,
                 uint8_t* values, Dtype dtype, uint8_t* spare) {
  for (size_t i = 0; i < projections.size(); ++i) {
    if (i && inputs[i].rows.data == inputs[i - 1].rows.data) continue;
    prepare(kernels, projections[i], inputs[i], place, index, values, dtype, spare);
  }
}

void project(const Kernels& kernels, std::span<const Projection> projections,
             const ProjectionInput* inputs, std::span<const GroupPlace> places, Matrix y,
             const Launch& launch) {
  const int64_t rows = places.back().span.start + places.back().span.size;
  std::vector<MixedGroup> groups;
  groups.reserve(projections.size() * places.size());
  for (size_t i = 0; i < projections.size(); ++i) {
    const Projection& each = projections[i];
    const MixedGemm gemm = each.gemm(inputs[i].rows, inputs[i].scales, y, rows);
    for (size_t j = 0; j < places.size() && each.weights.n; ++j) {
      groups.push_back(gemm.group(places[j]));
    }
    y.data += each.weights.n * size_of(each.problem.epilogue.y_dtype);
    if (i + 1 < projections.size() && share_a_problem(each, projections[i + 1])) continue;
    multiply(kernels, each, groups, launch);
    groups.clear();
  }
}

}  // namespace genai_ops::cpu
