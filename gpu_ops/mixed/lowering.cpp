#include "gpu_ops/mixed/lowering.h"

#include <string_view>

namespace genai_ops::gpu {
namespace {

// Widening moves nine times the bytes of a 4-bit weight, so reading that four times is cheaper.
constexpr int64_t kMostSkinnyRows = 4 * kBandRows;
constexpr int64_t kChunkRows = 128, kUsualChunkBytes = 64 << 20, kLargestChunkBytes = 256 << 20;

// With the X that `gemm` has now.
GemmProblem restated(GemmProblem problem, const MixedGemm& gemm) {
  problem.x_dtype = gemm.x_dtype, problem.groups = &gemm.whole, problem.mixed = &gemm.inputs;
  if (problem.grouping) problem.grouping = &gemm.grouping;
  return problem;
}

// A batch takes a launch for each matrix.
bool ran_on_tiles(const Queue& queue, const GemmProblem& problem, const MixedGemm& gemm,
                  const LibraryGemms& library) {
  const auto rows_fit = [&](const Matrix& matrix, Dtype dtype) {
    return matrix.row_bytes >= bytes_of(dtype, gemm.whole.k) && matrix.row_bytes <= kWidestRow;
  };
  if (gemm.is_chained() || gemm.inputs.w.has_fp8_table || !has_aligned_rows(gemm) ||
      !is_aligned(gemm.whole.x, gemm.grouping.x_step) || !rows_fit(gemm.whole.x, gemm.x_dtype) ||
      !rows_fit(gemm.whole.w, gemm.w_dtype)) {
    return false;
  }
  GemmProblem one = restated(problem, gemm);
  for (int64_t i = 0; i < gemm.grouping.count; ++i) {
    const MixedGroup group = gemm.group({i, {}, 0});
    const MixedInputs inputs{group.xs, group.ws};
    one.groups = &group, one.grouping = nullptr, one.mixed = &inputs;
    if (!library.tiled(queue, one)) return false;
  }
  return true;
}

void stage_x(const Queue& queue, MixedGemm& gemm, const GroupTable& table) {
  const int64_t row_bytes = bytes_of(Dtype::bf16, gemm.whole.k), bytes = gemm.whole.m * row_bytes;
  const int64_t step = gemm.is_chained() ? 0 : bytes;
  const Matrix x{queue.allocate(step ? step * gemm.grouping.count : bytes), row_bytes};
  widen_x(queue, gemm, table, x, step);
  gemm.whole.x = x, gemm.grouping.x_step = step, gemm.x_dtype = Dtype::bf16;
}

// The bytes of one widened row of each weight.
int64_t bytes_across(const MixedGemm& gemm) {
  return bytes_of(Dtype::bf16, gemm.whole.k) *
         (gemm.grouping.axis == GroupAxis::k ? 1 : gemm.grouping.count);
}

// The stream runs one chunk after another, so they can share their memory.
void run_in_chunks(const Queue& queue, const GemmProblem& problem, const MixedGemm& gemm,
                   const GroupTable& table, int64_t most_rows, const LibraryGemms& library) {
  const int64_t n = gemm.whole.n, row_bytes = bytes_of(Dtype::bf16, gemm.whole.k);
  const int64_t rows = std::min(round_up(ceil_div(n, ceil_div(n, most_rows)), kChunkRows), n);
  MixedGemm chunk = gemm;
  chunk.whole.w = {queue.allocate(rows * bytes_across(gemm)), row_bytes};
  chunk.grouping.w_step = gemm.grouping.axis == GroupAxis::k ? 0 : rows * row_bytes;
  chunk.grouping.zero_rest = false;
  GemmProblem dense = restated(problem, chunk);
  dense.mixed = nullptr, dense.w_dtype = Dtype::bf16, dense.w_layout = kPlain;
  for (int64_t first = 0; first < n; first += rows) {
    GemmGroup& part = chunk.whole;
    part.n = std::min(rows, n - first);
    widen_w(queue, gemm, table, {first, part.n}, part.w, chunk.grouping.w_step);
    library.dense(queue, dense);
    gemm.advance(part.y.data, part.n * size_of(gemm.y_dtype));
    gemm.advance(part.w_scale.data, part.n * part.w_scale.row_bytes);
    gemm.advance(part.bias, part.n * size_of(gemm.bias_dtype));
  }
}

void warn_if_slow(const Queue& queue, const MixedGemm& gemm) {
  if (has_aligned_rows(gemm) || gemm.whole.n * gemm.whole.k < kCostlyCopy) return;
  const bool is_shuffled = gemm.inputs.w.shuffle != Shuffle::none;
  if (is_shuffled && gemm.grouping.count > 1 && gemm.is_chained()) return;  // No op takes it plain.
  queue.warn(std::string("this takes a slower kernel, since the weight ") +
             (gemm.w_layout.is_tiled() ? "is packed for a CPU; move the layer with .to()"
              : is_shuffled            ? "is preshuffled; the rowwise op takes it plain"
                                       : "has rows that are not aligned to 16 bytes"));
}

}  // namespace

void mixed_gemm(const Queue& queue, const GemmProblem& problem, const LibraryGemms& library) {
  if (parts_of(queue, problem).empty()) return;
  MixedGemm gemm(problem, problem.groups[0]);
  warn_if_slow(queue, gemm);
  const std::string_view choice = queue.choice();
  const int64_t m = gemm.whole.m, count = gemm.grouping.count;
  const int64_t rows = gemm.grouping.axis == GroupAxis::m ? ceil_div(m, count) : m;
  const bool tries_tiles =
      choice.empty() ? rows > kBandRows : choice != kMixedSkinny && choice != kMixedWiden;
  const bool has_codes = gemm.inputs.x.scale.data;
  if (tries_tiles && has_codes && ran_on_tiles(queue, problem, gemm, library)) return;

  const GroupTable table = build_group_table(queue, gemm);
  if (gemm.x_dtype != Dtype::bf16 || gemm.inputs.x_in_int8 ||
      !is_aligned(gemm.whole.x, gemm.grouping.x_step)) {
    stage_x(queue, gemm, table);
  }
  if (tries_tiles && ran_on_tiles(queue, problem, gemm, library)) return;
  const bool widens = choice == kMixedWiden || (choice != kMixedSkinny && rows > kMostSkinnyRows);
  if (!widens || std::min(kChunkRows, gemm.whole.n) * bytes_across(gemm) > kLargestChunkBytes) {
    return skinny_mixed_gemm(queue, gemm, table);
  }
  const int64_t fitting = choice == kMixedWiden ? 0 : kUsualChunkBytes / bytes_across(gemm);
  run_in_chunks(queue, problem, gemm, table,
                std::max<int64_t>(fitting / kChunkRows, 1) * kChunkRows, library);
}

}  // namespace genai_ops::gpu
