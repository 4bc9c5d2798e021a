#include "gpu_ops/gemm/staging.h"

#include <numeric>

#include "gpu_ops/quantize/ops.h"

namespace genai_ops::gpu {
namespace {

constexpr int64_t kFloat = sizeof(float);

int64_t address_bits(const uint8_t* data, int64_t row_bytes, int64_t step) {
  return reinterpret_cast<intptr_t>(data) | row_bytes | step;
}

int64_t result_address_bits(const SplitGemm& gemm) {
  return address_bits(gemm.whole.y.data, gemm.whole.y.row_bytes, gemm.split.y_step);
}

bool can_write_in_place(const SplitGemm& gemm, int64_t alignment) {
  return gemm.y_dtype != Dtype::f32 && result_address_bits(gemm) % alignment == 0 &&
         gemm.whole.y.row_bytes <= std::max(kWidestRow, round_up(gemm.whole.n * 2, 16));
}

// Room for every group's rows. Sets the step from one group to the next.
uint8_t* allocate_rows(const Queue& queue, const Split& split, bool rows_are_cut, int64_t bytes,
                       int64_t& step) {
  step = rows_are_cut ? 0 : bytes;
  return queue.allocate(rows_are_cut ? bytes : bytes * split.count);
}

// Why x or w cannot be read in place, or nothing.
std::string reason_to_copy(const GemmProblem& problem, const SplitGemm& gemm, const Form& form,
                           bool is_w) {
  const Dtype given = is_w ? gemm.w_dtype : gemm.x_dtype;
  const Dtype wanted = is_w ? form.w_dtype : form.x_dtype;
  if (given == Dtype::f16 && wanted != given) {
    return kArchitecture + std::string(" has no float16 kernel; bfloat16 needs no copy");
  }
  if (wanted == Dtype::f32) {
    return std::string("the fast kernels take only ") + name_of(kOwnFp8) +
           " in blocks whose N and K are multiples of " + std::to_string(kGroupwiseSide);
  }
  if (given != wanted) {
    return kArchitecture + std::string(" needs ") + (given == kOwnFp8 ? "both operands" : "it") +
           " in " + name_of(kOwnFp8) +
           (is_fp8(wanted) ? "; genai_ops.to_fnuz converts it once" : "");
  }
  const WeightLayout layout = is_w ? problem.w_layout : WeightLayout::plain;
  if (layout == WeightLayout::packed) return "it is packed for a CPU; move the layer with .to()";
  if (layout == WeightLayout::preshuffled && !form.keeps_layout) {
    return "no preshuffled kernel here takes its size; leave it unshuffled";
  }
  if (gemm.split.cut == Cut::depth) return "groups that cut K may start anywhere";
  const int64_t unit = depth_unit(form), bytes = gemm.whole.k * size_of(given);
  if (gemm.whole.k % unit && !(is_w && problem.w_padded)) {
    return "K is not a multiple of " + std::to_string(unit);
  }
  const Matrix matrix = is_w ? gemm.whole.w : gemm.whole.x;
  if (address_bits(matrix.data, matrix.row_bytes, is_w ? gemm.split.w_step : gemm.split.x_step) %
      16) {
    return "its rows are not aligned to 16 bytes";
  }
  if (layout == WeightLayout::plain &&
      (matrix.row_bytes < bytes || matrix.row_bytes > std::max(kWidestRow, round_up(bytes, 16)))) {
    return "its rows overlap or lie far apart";
  }
  return "";
}

void stage_operand(const Queue& queue, const GemmProblem& problem, const SplitGemm& gemm,
                   SplitGemm& staged, bool is_w) {
  const Split& split = gemm.split;
  const int64_t size = size_of(is_w ? staged.w_dtype : staged.x_dtype);
  const int64_t rows = is_w ? gemm.whole.n : gemm.whole.m, gap = kStagedDepth * size;
  Matrix& matrix = is_w ? staged.whole.w : staged.whole.x;
  int64_t& step = is_w ? staged.split.w_step : staged.split.x_step;
  matrix.row_bytes = round_up(gemm.whole.k * size, gap);
  if (split.cut == Cut::depth) {
    matrix.row_bytes += split.count * gap;
    matrix.data = queue.allocate(rows * matrix.row_bytes), step = gap;
  } else {
    matrix.data = allocate_rows(queue, split, split.cut == (is_w ? Cut::columns : Cut::rows),
                                rows * matrix.row_bytes, step);
  }
  copy_operand(queue, gemm, staged, is_w, is_w ? problem.w_layout : WeightLayout::plain);
}

void stage_vectors(const Queue& queue, const SplitGemm& gemm, SplitGemm& staged) {
  const Split& split = gemm.split;
  const ScaleBlocks &given = gemm.blocks, &wanted = staged.blocks;
  const int64_t along = wanted.along(gemm.whole.k);
  const auto stage = [&](Scales& scales, int64_t& step, bool same_rows, int64_t rows, bool is_cut) {
    if (!scales.data) return false;
    const bool in_order = (rows == 1 || scales.row_bytes == along * kFloat) &&
                          (along == 1 || (scales.depth_bytes == kFloat && !is_cut));
    const bool fits = same_rows && given.depth == wanted.depth && in_order &&
                      address_bits(scales.data, 0, step) % kFloat == 0;
    if (!fits) scales.data = allocate_rows(queue, split, is_cut, rows * along * kFloat, step);
    scales.row_bytes = kFloat;  // A group then starts at its first row's scales.
    return !fits;
  };
  GemmGroup& whole = staged.whole;
  const Vectors which{stage(whole.x_scale, staged.split.x_scale_step, given.x_rows == wanted.x_rows,
                            whole.m, split.cut == Cut::rows),
                      stage(whole.w_scale, staged.split.w_scale_step, given.w_rows == wanted.w_rows,
                            ceil_div(whole.n, wanted.w_rows), split.cut == Cut::columns),
                      whole.bias && (gemm.bias_dtype != Dtype::f32 ||
                                     address_bits(whole.bias, 0, split.bias_step) % kFloat)};
  if (which.bias) {
    whole.bias = allocate_rows(queue, split, false, whole.n * kFloat, staged.split.bias_step);
  }
  if (which.x_scale || which.w_scale || which.bias) copy_vectors(queue, gemm, staged, which);
}

}  // namespace

SplitGemm with_quantized_x(const Queue& queue, const GemmProblem& problem, SplitGemm gemm) {
  if (!problem.quantize_x) return gemm;
  GemmGroup& whole = gemm.whole;
  const int64_t along = gemm.blocks.along(whole.k), row_bytes = round_up(whole.k, kStagedDepth);
  QuantizeProblem p{};
  p.granularity = gemm.blocks.depth ? Granularity::block : Granularity::row;
  p.rows = whole.m, p.columns = p.by_row.q_columns = whole.k;
  p.x_dtype = gemm.x_dtype, p.q_dtype = gemm.w_dtype;
  p.x = whole.x, p.q = {queue.allocate(whole.m * row_bytes), row_bytes};
  p.scale = {queue.allocate(whole.m * along * kFloat), along * kFloat, kFloat};
  p.recipe = *problem.quantize_x;
  p.by_block = {1, gemm.blocks.depth, false, {}, 0};
  // e4m3fnuz's values up to 224 are e4m3fn's, halved, so this rounds as every other device does.
  quantize_to(
      queue, p,
      problem.w_halved ? fp8_format(Dtype::e4m3fn).largest / 2 : fp8_format(p.q_dtype).largest);
  whole.x = p.q, whole.x_scale = p.scale, gemm.x_dtype = p.q_dtype;
  return gemm;
}

float factor_for(const GemmProblem& problem, const SplitGemm& gemm, const Form& form) {
  const auto undo_halving = [](Dtype given, Dtype staged) {
    return given == Dtype::e4m3fn && staged == Dtype::e4m3fnuz ? 2 : 1;
  };
  return problem.scale * (problem.w_halved ? 2 : 1) * undo_halving(gemm.x_dtype, form.x_dtype) *
         undo_halving(gemm.w_dtype, form.w_dtype);
}

SplitGemm with_staged_inputs(const Queue& queue, const GemmProblem& problem, const SplitGemm& gemm,
                             const Form& form) {
  SplitGemm staged = gemm;
  staged.x_dtype = form.x_dtype, staged.w_dtype = form.w_dtype;
  staged.bias_dtype = Dtype::f32, staged.blocks = form.blocks;
  for (const bool is_w : {false, true}) {
    const std::string reason = reason_to_copy(problem, gemm, form, is_w);
    if (reason.empty()) continue;
    stage_operand(queue, problem, gemm, staged, is_w);
    if (is_w &&
        gemm.whole.n * gemm.whole.k * (gemm.split.w_step ? gemm.split.count : 1) >= kCostlyCopy) {
      queue.warn("each call copies the " + (name_of(gemm.w_dtype) + (" weight, since " + reason)));
    }
  }
  if (!staged.whole.w.row_bytes) staged.whole.w.row_bytes = gemm.whole.k;  // It is preshuffled.
  if (form.x_dtype == Dtype::f32) staged.whole.x_scale = staged.whole.w_scale = {};
  stage_vectors(queue, gemm, staged);
  return staged;
}

int64_t widest_store(const SplitGemm& gemm) {
  if (gemm.split.cut == Cut::columns) return 1;
  const int64_t place = can_write_in_place(gemm, 2) ? result_address_bits(gemm) / 2 : 0;
  return std::gcd(place | gemm.whole.n, 8);
}

StagedResults::StagedResults(const Queue& queue, const SplitGemm& gemm, int64_t alignment)
    : given_(gemm), staged_(gemm) {
  if (can_write_in_place(gemm, alignment)) return;
  const int64_t row_bytes = round_up(gemm.whole.n * 2, 16);
  const bool shared = gemm.split.cut == Cut::rows || gemm.split.cut == Cut::columns;
  low_bytes_ = gemm.whole.m * row_bytes * (shared ? 1 : gemm.split.count);
  staged_.whole.y = {queue.allocate(low_bytes_ * size_of(gemm.y_dtype) / 2), row_bytes};
  staged_.split.y_step = shared ? 0 : gemm.whole.m * row_bytes;
  staged_.y_dtype = Dtype::bf16;
}

SplitGemm StagedResults::gemm(bool low_halves) const {
  SplitGemm result = staged_;
  if (low_halves) result.whole.y.data += low_bytes_;
  return result;
}

void StagedResults::deliver(const Queue& queue) const {
  if (low_bytes_) copy_results(queue, staged_, given_, low_bytes_);
}

}  // namespace genai_ops::gpu
