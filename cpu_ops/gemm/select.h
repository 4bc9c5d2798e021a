// Chooses how to run a GEMM. It looks at sizes and touches no operand.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/backend.h"
#include "core/groups.h"
#include "cpu_ops/gemm/kernels.h"

namespace genai_ops::cpu {

inline constexpr int64_t kPassWords = 2 << 20;  // 8 MiB of widened x.

// The size of the fewest equal parts, each a multiple of `unit`, that are at most about `largest`.
constexpr int64_t even_part(int64_t total, int64_t largest, int64_t unit, int64_t multiple = 1) {
  const int64_t parts = round_up(ceil_div(total, largest > unit ? largest : unit), multiple);
  return round_up(ceil_div(total, parts), unit);
}

// gemm/kernels.h has each one's contract. `bands` is a panel kernel on matrix units.
enum class MicroKernel { dot, tile, stream, panel, bands };

// Rows of one group's x that are widened together. A task multiplies them by some rows of w.
struct Block {
  const GemmGroup* group;
  int64_t first_row, rows;
  MicroKernel kernel;
  bool x_stays;       // All its widened rows fit in L2.
  int64_t unit_rows;  // Rows that are widened as a unit.
  int64_t row_words;  // The space for a widened row.
  int64_t task_columns;
  int64_t depth_blocks;  // Scales in a row of x.
  // Places within the block's pass.
  int64_t first_word, first_scale, first_unit, first_task;

  bool is_along_m() const { return kernel == MicroKernel::tile || kernel == MicroKernel::stream; }
  bool is_along_n() const { return kernel == MicroKernel::panel || kernel == MicroKernel::bands; }
  // Whether it takes K a strip's depth at a time.
  bool is_sliced() const {
    return kernel == MicroKernel::panel
               ? rows > unit_rows
               : kernel == MicroKernel::tile || kernel == MicroKernel::bands;
  }
  int64_t units() const { return ceil_div(rows, unit_rows); }
  int64_t padded_rows() const { return units() * unit_rows; }
  int64_t tasks() const { return ceil_div(group->n, task_columns); }
};

// Blocks whose widened rows share the scratch space at one time.
struct Pass {
  std::vector<Block> blocks;
  int64_t words = 0, scales = 0, units = 0, tasks = 0;
};

struct Plan {
  int threads;
  std::vector<Pass> passes;
};

// That of group `index`. Without `reads_sizes`, the groups are taken to be of one size.
Span next_span(const GroupedGemm& gemm, int64_t index, Span previous, bool reads_sizes);

// Those that have something to write. Rows that are to be zeros become a group with no depth.
std::vector<GemmGroup> list_groups(const GemmProblem& problem, bool reads_sizes);

// Changes to an instruction set's blocking that a caller may choose.
inline constexpr const char* kBlockingChoices =
    "blocking_dots blocking_tiles blocking_short blocking_tall blocking_narrow blocking_wide";
Blocking with_choice(Blocking blocking, std::string_view choice);

// `threads` changes only who computes an element, never the order of its sum.
Plan select(const GemmProblem& problem, std::span<const GemmGroup> groups, const Blocking& blocking,
            const PanelKernels& panel, int threads);

// Describes the first group's kernel, and counts every group's tasks.
Step step_of(const Plan& plan, const Blocking& blocking);

}  // namespace genai_ops::cpu
