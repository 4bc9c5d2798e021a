#include "gpu_ops/gemm/staging.h"

namespace genai_ops::gpu {
namespace {

int64_t address_bits(const uint8_t* data, int64_t row_bytes, int64_t step) {
  return reinterpret_cast<intptr_t>(data) | row_bytes | step;
}

// Room for every group's rows. Sets the step from one group to the next.
uint8_t* allocate_rows(const Queue& queue, const Grouping& grouping, bool rows_are_cut,
                       int64_t bytes, int64_t& step) {
  step = rows_are_cut ? 0 : bytes;
  return queue.allocate(rows_are_cut ? bytes : bytes * grouping.count);
}

// Why x or w cannot be read in place, or nothing.
std::string reason_to_copy(const GemmProblem& problem, const GroupedGemm& gemm,
                           const InputForm& form, bool is_w) {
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
  const WeightLayout layout = is_w ? problem.w_layout : kPlain;
  if (layout == k4x64) return "it is packed for a CPU; move the layer with .to()";
  if (is_preshuffled(layout) && !form.keeps_layout) {
    return "no preshuffled kernel here takes its size; leave it unshuffled";
  }
  if (gemm.grouping.axis == GroupAxis::k) return "groups along K may start anywhere";
  const int64_t unit = depth_unit(form), bytes = gemm.whole.k * size_of(given);
  if (gemm.whole.k % unit && layout.depth % 16) {
    return "K is not a multiple of " + std::to_string(unit);
  }
  const Matrix matrix = is_w ? gemm.whole.w : gemm.whole.x;
  if (address_bits(matrix.data, matrix.row_bytes,
                   is_w ? gemm.grouping.w_step : gemm.grouping.x_step) %
      16) {
    return "its rows are not aligned to 16 bytes";
  }
  if (!layout.is_tiled() &&
      (matrix.row_bytes < bytes || matrix.row_bytes > std::max(kWidestRow, round_up(bytes, 16)))) {
    return "its rows overlap or lie far apart";
  }
  return "";
}

void stage_operand(const Queue& queue, const GemmProblem& problem, const GroupedGemm& gemm,
                   GroupedGemm& staged, bool is_w) {
  const Grouping& grouping = gemm.grouping;
  const int64_t size = size_of(is_w ? staged.w_dtype : staged.x_dtype);
  const int64_t rows = is_w ? gemm.whole.n : gemm.whole.m, gap = kStagedDepth * size;
  Matrix& matrix = is_w ? staged.whole.w : staged.whole.x;
  int64_t& step = is_w ? staged.grouping.w_step : staged.grouping.x_step;
  matrix.row_bytes = round_up(gemm.whole.k * size, gap);
  if (grouping.axis == GroupAxis::k) {
    matrix.row_bytes += grouping.count * gap;
    matrix.data = queue.allocate(rows * matrix.row_bytes), step = gap;
  } else {
    matrix.data =
        allocate_rows(queue, grouping, grouping.axis == (is_w ? GroupAxis::n : GroupAxis::m),
                      rows * matrix.row_bytes, step);
  }
  copy_operand(queue, gemm, staged, is_w, is_w ? problem.w_layout : kPlain);
}

bool can_read_vectors(const GroupedGemm& gemm, const InputForm& form) {
  const ScaleBlocks& given = gemm.blocks;
  const int64_t x_stride = gemm.whole.x_scale.row_bytes;
  return form.reads_any_vectors && given.depth == form.blocks.depth &&
         given.w_rows == form.blocks.w_rows &&
         (given.x_rows == 1 || given.x_rows == form.blocks.w_rows) && x_stride >= 0 &&
         x_stride <= kWidestRow;
}

void stage_vectors(const Queue& queue, const GroupedGemm& gemm, GroupedGemm& staged) {
  const Grouping& grouping = gemm.grouping;
  const ScaleBlocks &given = gemm.blocks, &wanted = staged.blocks;
  const int64_t along = wanted.along(gemm.whole.k);
  const auto stage = [&](Scales& scales, int64_t& step, bool same_rows, int64_t rows, bool is_cut) {
    if (!scales.data) return false;
    const bool in_order = (rows == 1 || scales.row_bytes == along * kScaleBytes) &&
                          (along == 1 || (scales.depth_bytes == kScaleBytes && !is_cut));
    const bool fits = same_rows && given.depth == wanted.depth && in_order &&
                      address_bits(scales.data, 0, step) % kScaleBytes == 0;
    if (!fits)
      scales.data = allocate_rows(queue, grouping, is_cut, rows * along * kScaleBytes, step);
    scales.row_bytes = kScaleBytes;  // A group then starts at its first row's scales.
    return !fits;
  };
  GemmGroup& whole = staged.whole;
  const Vectors which{
      stage(whole.x_scale, staged.grouping.x_scale_step, given.x_rows == wanted.x_rows, whole.m,
            grouping.axis == GroupAxis::m),
      stage(whole.w_scale, staged.grouping.w_scale_step, given.w_rows == wanted.w_rows,
            ceil_div(whole.n, wanted.w_rows), grouping.axis == GroupAxis::n),
      whole.bias && (gemm.bias_dtype != Dtype::f32 ||
                     address_bits(whole.bias, 0, grouping.bias_step) % kScaleBytes)};
  if (which.bias) {
    whole.bias =
        allocate_rows(queue, grouping, false, whole.n * kScaleBytes, staged.grouping.bias_step);
  }
  if (which.x_scale || which.w_scale || which.bias) copy_vectors(queue, gemm, staged, which);
}

}  // namespace

float factor_for(const GemmProblem& problem, const GroupedGemm& gemm, const InputForm& form) {
  const auto undo_halving = [](Dtype given, Dtype staged) {
    return given == Dtype::e4m3fn && staged == Dtype::e4m3fnuz ? 2 : 1;
  };
  return problem.epilogue.scale * (problem.w_layout.halved ? 2 : 1) *
         undo_halving(gemm.x_dtype, form.x_dtype) * undo_halving(gemm.w_dtype, form.w_dtype);
}

bool needs_no_staging(const GemmProblem& problem, const GroupedGemm& gemm, const InputForm& form) {
  return reason_to_copy(problem, gemm, form, false).empty() &&
         reason_to_copy(problem, gemm, form, true).empty() && can_read_vectors(gemm, form);
}

GroupedGemm with_staged_inputs(const Queue& queue, const GemmProblem& problem,
                               const GroupedGemm& gemm, const InputForm& form) {
  GroupedGemm staged = gemm;
  staged.x_dtype = form.x_dtype, staged.w_dtype = form.w_dtype;
  staged.bias_dtype = Dtype::f32, staged.blocks = form.blocks;
  for (const bool is_w : {false, true}) {
    const std::string reason = reason_to_copy(problem, gemm, form, is_w);
    if (reason.empty()) continue;
    stage_operand(queue, problem, gemm, staged, is_w);
    if (gemm.grouping.axis == GroupAxis::k) continue;  // No change of the caller's would avoid it.
    if (is_w && gemm.whole.n * gemm.whole.k * (gemm.grouping.w_step ? gemm.grouping.count : 1) >=
                    kCostlyCopy) {
      queue.warn("each call copies the " + (name_of(gemm.w_dtype) + (" weight, since " + reason)));
    }
  }
  GemmGroup& whole = staged.whole;
  const bool is_scaled_already = form.x_dtype == Dtype::f32;
  if (is_scaled_already) whole.x_scale = whole.w_scale = {};
  if (is_scaled_already ? form.reads_any_vectors : can_read_vectors(gemm, form)) {
    staged.bias_dtype = gemm.bias_dtype;
    if (!is_scaled_already) staged.blocks = gemm.blocks;
    return staged;
  }
  stage_vectors(queue, gemm, staged);
  if (form.reads_any_vectors && form.blocks.depth) {  // No op groups blocks that need this copy.
    whole.x_scale.row_bytes = whole.w_scale.row_bytes = form.blocks.along(whole.k) * kScaleBytes;
    whole.x_scale.depth_bytes = whole.w_scale.depth_bytes = kScaleBytes;
  }
  return staged;
}

}  // namespace genai_ops::gpu
