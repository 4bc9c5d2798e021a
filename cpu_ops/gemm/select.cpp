#include "cpu_ops/gemm/select.h"

#include <algorithm>

#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kDotTaskBytes = 64 << 10;  // Small enough to even out, large enough to pay off.

bool fits_in_l2(const Block& block, const Blocking& blocking) {
  const int slices = block.is_along_n() ? 1 : 2;  // A panel's are twice as long as a tile's.
  return block.rows * block.row_words <= blocking.block_rows * blocking.strip_words * slices;
}

// The first block of a group whose w is in wide panels. `unit_rows` is the most that a tile has.
Block shape_panel_block(const GemmGroup& group, const Blocking& blocking, const PanelKernels& panel,
                        int threads) {
  Block block{};
  block.group = &group;
  const bool in_bands = panel.multiply_in_bands && group.m > blocking.dot_limit;
  block.kernel = in_bands ? MicroKernel::bands : MicroKernel::panel;
  block.unit_rows = in_bands ? blocking.lanes : panel.tile_rows;
  block.row_words = round_up(group.k, kStep) / blocking.elements_per_word;
  const int64_t fitting = kPassWords / std::max<int64_t>(block.row_words, 1);
  block.rows = std::min(group.m, even_part(group.m, std::min<int64_t>(blocking.block_rows, fitting),
                                           block.unit_rows));
  block.x_stays = fits_in_l2(block, blocking);
  const int64_t widest = block.x_stays
                             ? std::min<int64_t>(2 * kDotTaskBytes / std::max(group.k, kStep), 256)
                             : blocking.block_columns;
  block.task_columns = even_part(group.n, widest, kPanelColumns, threads);
  return block;
}

// The first block of any other group.
Block shape_block(const GemmProblem& problem, const GemmGroup& group, const Blocking& blocking,
                  int threads) {
  Block block{};
  block.group = &group;
  const bool can_stream = group.m <= blocking.stream_limit && problem.w_layout != kPreshuffled;
  const bool is_large = blocking.stream_side && std::min(group.n, group.k) >= blocking.stream_side;
  const bool tiled = group.m > blocking.dot_limit ||
                     (can_stream && is_large && is_fp8(problem.w_dtype) && !problem.blocks.depth);
  block.row_words = round_up(group.k, kStep) / blocking.elements_per_word;
  if (tiled) {
    const int64_t fitting = kPassWords / std::max<int64_t>(block.row_words, 1);
    block.unit_rows = blocking.lanes;
    block.rows = even_part(group.m, std::min<int64_t>(blocking.block_rows, fitting),
                           kMaxTilePanels * blocking.lanes);
    // Wide tasks pay for fetching x. While all of x stays in L2, narrow ones read w in longer runs.
    block.x_stays = fits_in_l2(block, blocking);
    block.kernel = can_stream && block.x_stays ? MicroKernel::stream : MicroKernel::tile;
    const int64_t widest = block.x_stays ? 4 * blocking.strip_rows : blocking.block_columns;
    block.task_columns = even_part(group.n, widest, blocking.strip_rows, threads);
  } else {
    block.kernel = MicroKernel::dot;
    block.unit_rows = 1;
    block.rows = group.m;
    block.row_words += kCacheLine / sizeof(Word);  // Puts the rows in different cache sets.
    const int64_t widest = std::min<int64_t>(kDotTaskBytes / std::max(group.k, kStep), 256);
    block.task_columns = even_part(group.n, widest, kShuffleSide, threads);
  }
  return block;
}

void append(Plan& plan, Block block) {
  if (block.kernel == MicroKernel::panel)
    block.unit_rows = even_part(block.rows, block.unit_rows, 1);
  const int64_t words = block.padded_rows() * block.row_words;
  // Many threads need many rows at once when w is narrow.
  const int64_t budget = kPassWords * ceil_div(plan.threads, 8);
  if (plan.passes.empty() || plan.passes.back().words + words > budget) plan.passes.emplace_back();
  Pass& pass = plan.passes.back();
  block.first_word = pass.words;
  block.first_scale = pass.scales;
  block.first_unit = pass.units;
  block.first_task = pass.tasks;
  pass.words += words;
  pass.scales += block.padded_rows() * block.depth_blocks;
  pass.units += block.units();
  pass.tasks += block.tasks();
  pass.blocks.push_back(block);
}

}  // namespace

Blocking with_choice(Blocking blocking, std::string_view choice) {
  if (choice == "blocking_dots") blocking.dot_limit *= 3, blocking.stream_side = 0;
  if (choice == "blocking_tiles") blocking.dot_limit = blocking.stream_limit = 0;
  if (choice == "blocking_short") blocking.block_rows /= 2;
  if (choice == "blocking_tall") blocking.block_rows *= 2;
  if (choice == "blocking_narrow") blocking.block_columns /= 2;
  if (choice == "blocking_wide") blocking.block_columns *= 2;
  return blocking;
}

Plan select(const GemmProblem& problem, std::span<const GemmGroup> groups, const Blocking& blocking,
            const PanelKernels& panel, int threads) {
  double work = 0;
  for (const GemmGroup& group : groups) {
    // Fetching a weight takes about as long as multiplying it by eight rows.
    work += double(group.n) * (group.k + kStep) * (1 + group.m / 8.0);
  }
  Plan plan{threads_for(work, threads), {}};
  for (const GemmGroup& group : groups) {
    Block block = is_in_wide_panels(problem.w_layout)
                      ? shape_panel_block(group, blocking, panel, plan.threads)
                      : shape_block(problem, group, blocking, plan.threads);
    block.depth_blocks = problem.blocks.along(group.k);
    for (const int64_t rows = block.rows; block.first_row < group.m; block.first_row += rows) {
      block.rows = std::min(rows, group.m - block.first_row);
      append(plan, block);
    }
  }
  return plan;
}

Step step_of(const Plan& plan, const Blocking& blocking) {
  if (plan.passes.empty()) return "gemm";
  const Block& first = plan.passes[0].blocks[0];
  constexpr const char* kNames[] = {"dot", "tile", "stream", "panel", "panel in bands"};
  Step step(kNames[int(first.kernel)], first.rows, first.task_columns,
            first.is_sliced() ? blocking.strip_words * blocking.elements_per_word : first.group->k,
            0);
  for (const Pass& pass : plan.passes) step.blocks += pass.tasks;
  return step;
}

}  // namespace genai_ops::cpu
