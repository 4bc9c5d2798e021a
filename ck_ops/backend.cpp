// The CK back end. For a GEMM it selects a kernel, stages the inputs, and shares out the tiles.
#include "gpu_ops/backend.h"

#include <stdexcept>
#include <vector>

#include "ck_ops/reduce.h"
#include "ck_ops/select.h"
#include "ck_ops/skinny.h"
#include "ck_ops/table.h"
#include "gpu_ops/gemm/select.h"

namespace genai_ops::ck_ops {
namespace {

using gpu::Queue;

// CK counts a tile's bytes in 32 bits, and adds 2^31 to the offset of a masked load. So a tile
// takes fewer rows where they are huge.
uint32_t rows_that_fit(int64_t rows, const Matrix& operand, int64_t k) {
  constexpr int64_t kMostBytes = 1 << 30;
  if (operand.row_bytes > kMostBytes) {
    throw std::length_error("K is " + std::to_string(k) +
                            ", but a row may take at most 2^30 bytes on this back end");
  }
  return rows * operand.row_bytes <= kMostBytes ? rows : kMostBytes / operand.row_bytes;
}

// For groups, table_for(a tile's rows, its columns) gives the Table.
template <class TableFor>
Work work_of(const Queue& queue, const Selection& selection, const GemmShape& shape,
             std::span<const GroupedGemm> parts, float factor, const TableFor& table_for) {
  const GroupedGemm& first = parts[0];
  Work work{};
  work.whole = first.whole;
  work.x_dtype = first.x_dtype, work.w_dtype = first.w_dtype;
  work.preshuffled = selection.form.keeps_layout, work.block_scaled = first.blocks.depth;
  work.x_scale_shift = std::countr_zero<uint64_t>(first.blocks.x_rows);
  work.w_scale_shift = std::countr_zero<uint64_t>(first.blocks.w_rows);
  work.epilogue = {factor, first.y_dtype, first.bias_dtype};
  work.slice_k = selection.slice_k, work.slices = ceil_div(shape.most_k, selection.slice_k);
  work.rows = selection.instance.tile.m, work.columns = selection.instance.tile.n;
  int64_t n = 0;
  for (const GroupedGemm& part : parts) {
    work.rows = rows_that_fit(work.rows, part.whole.x, part.whole.k);
    work.columns = rows_that_fit(work.columns, part.whole.w, part.whole.k);
    n = std::max(n, part.whole.n);
  }

  const Table table = shape.grouped ? table_for(work.rows, work.columns)
                                    : Table{nullptr, ceil_div(first.whole.m, work.rows)};
  const int64_t across = shape.groups_along_n ? 1 : ceil_div(n, work.columns);
  if (double(table.size) * across * work.slices > INT32_MAX) {
    throw std::length_error("the problem takes over 2^31 blocks on this back end");
  }
  work.table = table.bands, work.tiles = table.size * across, work.across = across;
  work.full_panels = table.size / kPanelBands;
  work.last_panel = std::max<uint32_t>(table.size % kPanelBands, 1);
  if (work.slices > 1) {
    constexpr int64_t kSpare = 4;  // The reduction reads this many sums at once.
    work.partial_sums =
        queue.allocate_array<float>(int64_t{work.blocks()} * work.rows * work.columns + kSpare);
  }
  return work;
}

Work work_of(const Queue& queue, const Selection& selection, const GemmShape& shape,
             std::span<const GroupedGemm> parts, float factor) {
  return work_of(queue, selection, shape, parts, factor, [&](int64_t rows, int64_t columns) {
    return parts.size() > 1 ? build_table(queue, parts, rows)
                            : build_table(queue, parts[0], rows, columns);
  });
}

void run(const Queue& queue, const Instance& instance, const Work& work) {
  const auto& [name, family, tile, launch] = instance;
  Step step(name, tile.m, tile.n, tile.k, work.blocks());
  step.k_slices = work.slices;
  if (!queue.explains(step)) launch(work, queue.stream());
  if (work.slices > 1) reduce_slices(queue, work);
}

bool tiled_mixed_gemm(const Queue& queue, const GemmProblem& problem) {
  const GroupedGemm parts[] = {{problem, problem.groups[0]}};
  const GemmShape shape = gpu::shape_of(problem, parts);
  const auto selection =
      select_mixed(instances(), shape, *problem.mixed, queue.machine(), queue.choice());
  if (!selection) return false;
  Work work = work_of(queue, *selection, shape, parts, 1);
  work.x_coding = problem.mixed->x, work.w_coding = problem.mixed->w;
  run(queue, selection->instance, work);
  return true;
}

void gemm(const Queue& queue, const GemmProblem& problem) {
  if (problem.mixed) return gpu::mixed_gemm(queue, problem, {gemm, tiled_mixed_gemm});
  std::vector<GroupedGemm> parts = gpu::parts_of(queue, problem);
  if (parts.empty()) return;
  if (problem.parallelism.max_units)
    queue.warn("num_sms is not used, since CK's kernels take every compute unit");
  GemmShape shape = gpu::shape_of(problem, parts);
  // Staging copies a misaligned weight, and puts it back in order as it does.
  if (reinterpret_cast<uintptr_t>(parts[0].whole.w.data) % 16) shape.w_layout = kPlain;
  const Selection selection =
      select(instances(), shape, problem.parallelism.split_k, queue.machine(), queue.choice());
  const float factor = gpu::stage_inputs(queue, problem, parts, selection.form);
  run(queue, selection.instance, work_of(queue, selection, shape, parts, factor));
}

class ExpertTiles : public gpu::ExpertGemms {
 public:
  explicit ExpertTiles(const Queue& queue) : queue_(queue) {}

  // Says whether a tile takes the stage.
  bool add(const gpu::Stage& stage) {
    const std::vector<GroupedGemm> parts(stage.parts.begin(), stage.parts.end());
    const GemmShape shape = gpu::shape_of(stage.problem, parts);
    const Selection selection =
        select_unsplit(instances(), shape, queue_.machine(), queue_.choice());
    for (const GroupedGemm& part : parts) {
      if (!gpu::needs_no_staging(stage.problem, part, selection.form)) return false;
    }
    const auto table_for = [&](int64_t rows, int64_t) -> Table {
      const int64_t each = table_size(parts[0], rows), size = each * parts.size();
      GemmGroup* const bands = queue_.allocate_array<GemmGroup>(size);
      for (size_t i = 0; i < parts.size(); ++i)
        tables_.push_back({parts[i], rows, bands + i * each});
      return {bands, size};
    };
    const float factor = gpu::factor_for(stage.problem, parts[0], selection.form);
    launches_.emplace_back(selection.instance,
                           work_of(queue_, selection, shape, parts, factor, table_for));
    return true;
  }

  void sort(const gpu::SortWork& work) const override {
    sort_and_write_tables(queue_, work, tables_);
  }
  void multiply(size_t stage) const override {
    run(queue_, launches_[stage].first, launches_[stage].second);
  }

 private:
  const Queue& queue_;
  std::vector<ExpertTable> tables_;
  std::vector<std::pair<Instance, Work>> launches_;
};

const WeightLayout& layout_for(const WeightUse& use) {
  const bool preshuffles =
      use.element == Dtype::e4m3fn && use.has_fp8_rows && prefers_preshuffled(instances(), use.k);
  if (!preshuffles) return gpu::layout_for(use);
  return gpu::kOwnFp8 == Dtype::e4m3fnuz ? kHalvedPreshuffled : kPreshuffled;
}

}  // namespace
}  // namespace genai_ops::ck_ops

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend,
                                      bool only_explains) {
  using namespace ck_ops;
  return gpu::open<ck_ops::gemm, gpu::plan_each_stage<ExpertTiles>>(
      abi, backend, only_explains, gpu::choices({kSkinny}, instances()), ck_ops::layout_for);
}
