// The loop nest of the mixed-input GEMM. In each pass the team arranges some rows of x, then shares
// out tasks that multiply them by rows of w.
#include <cstring>
#include <utility>

#include "cpu_ops/memory.h"
#include "cpu_ops/mixed/operands.h"
#include "cpu_ops/mixed/plan.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

// Where each buffer starts in the scratch space, or, with no `base`, how much they all take.
struct MixedBuffers {
  MixedBuffers(const MixedPlan& plan, const MixedBlocking& blocking, uint8_t* base, int thread) {
    int64_t words = 0, steps = 0, depth = 0, columns = 0, results = 0, repack = 0;
    for (const MixedPass& pass : plan.passes) {
      words = std::max(words, pass.words), steps = std::max(steps, pass.steps);
      for (const MixedBlock& block : pass.blocks) {
        depth = std::max(depth, block.group->k), columns = std::max(columns, block.task_columns);
        results = std::max(results, block.padded_rows * (block.task_columns + kPanelRows));
        if (!block.group->k) continue;
        repack = std::max(repack, repacked_bytes(block.group->ws, kColumnUnit, block.slice_depth));
      }
    }
    const auto take = [&]<class T>(T*& buffer, int64_t count) {
      buffer = base ? reinterpret_cast<T*>(base + bytes) : nullptr;
      bytes += round_up(count * sizeof(T), kCacheLine);
    };
    take(x, words), take(x_steps, steps);
    const int64_t strip = blocking.strip_words * blocking.strip_panels * kPanelRows;
    for (int i = 0; i <= thread; ++i) {
      bytes += kThreadGapBytes;
      take(row, depth), take(repacked, repack), take(sums, results);
      take(w_scales, columns), take(bias, columns);
      take(staged.words, strip), take(staged.scales, strip / 4),
          take(staged.zero_points, strip / 4);
    }
  }

  int64_t bytes = 0;
  Word* x;  // These two are shared by the team.
  StepOfX* x_steps;
  float *row, *sums, *w_scales, *bias;
  uint8_t* repacked;
  Staged staged{};
};

class MixedWorker {
 public:
  MixedWorker(const Kernels& all, const MixedKernels& kernels, const GemmProblem& problem,
              const MixedBuffers& buffers)
      : all_(all),
        kernels_(kernels),
        own_(kernels.of(problem.w_dtype)),
        problem_(problem),
        buffers_(buffers) {}

  void arrange(const MixedBlock& block, int64_t row) const {
    const MixedGroup& group = *block.group;
    if (group.k == 0) return;
    if (row < block.rows) {
      read_row(all_, group.xs, block.first_row + row, group.k, buffers_.row);
    } else {
      std::fill_n(buffers_.row, group.k, 0.0f);
    }
    const int64_t unit = int8_block_of(group.ws);
    StepOfX* steps = buffers_.x_steps + block.first_step + row * block.steps;
    for (int64_t slice = 0, k = 0; k < group.k; ++slice, k += block.slice_depth) {
      const int64_t depth = std::min(block.slice_depth, group.k - k);
      Word* const words = x_slice(block, slice) + row * block.slice_words;
      own_.arrange_x(buffers_.row + k, depth / unit, unit / kRun, words, steps);
      steps += depth / block.step;
      if (block.is_direct) continue;
      std::fill(words + depth / kernels_.elements_per_word, words + block.slice_words, 0);
    }
  }

  void run(const MixedBlock& block, int64_t task) const {
    const MixedGroup& group = *block.group;
    const int64_t first = task * block.task_columns;
    const int64_t columns = std::min(block.task_columns, group.n - first);
    // One vector more than a row needs puts the rows in different cache sets.
    const int64_t stride = block.task_columns + kPanelRows;
    if (group.k == 0) {
      std::fill_n(buffers_.sums, block.rows * stride, 0.0f);
    } else {
      block.is_direct ? multiply_directly(block, first, columns, stride)
                      : multiply_strips(block, first, columns, stride);
    }

    const Epilogue& epilogue = problem_.epilogue;
    const bool has_scales = group.w_scale.data && group.k;
    std::fill_n(buffers_.w_scales, block.task_columns, 1.0f);
    std::fill_n(buffers_.bias, block.task_columns, 0.0f);
    for (int64_t i = 0; has_scales && i < columns; ++i) {
      buffers_.w_scales[i] = group.w_scale.get(first + i);
    }
    if (group.bias) {
      all_.floats.to_float[epilogue.bias_dtype](group.bias + first * size_of(epilogue.bias_dtype),
                                                buffers_.bias, columns);
    }
    for (int64_t i = 0, row = block.first_row; i < block.rows; ++i, ++row) {
      all_.floats.epilogue[epilogue.y_dtype](
          {.sums = buffers_.sums + i * stride,
           .w_scale = buffers_.w_scales,
           .bias = buffers_.bias,
           .unit = 1,
           .x_scale = group.x_scale.data && group.k ? group.x_scale.get(row) : 1,
           .excess = 0,
           .y = group.y.row(row) + first * size_of(epilogue.y_dtype),
           .count = columns});
    }
  }

 private:
  Word* x_slice(const MixedBlock& block, int64_t slice) const {
    return buffers_.x + block.first_word + slice * block.padded_rows * block.slice_words;
  }

  // Rows that do not fit the registers take another turn, while the weights are still in cache.
  void multiply_directly(const MixedBlock& block, int64_t first, int64_t columns,
                         int64_t stride) const {
    const MixedGroup& group = *block.group;
    const Panels w =
        panels_of(all_, group.ws, {first, columns, 0, group.k, block.step}, buffers_.repacked);
    const int64_t at_once =
        ceil_div(block.rows, ceil_div(block.rows, kernels_.blocking.direct_rows));
    for (int64_t row = 0; row < block.rows; row += at_once) {
      own_.direct[std::min(at_once, block.rows - row) - 1](
          {.x = x_slice(block, 0) + row * block.slice_words,
           .x_stride = block.slice_words,
           .x_steps = buffers_.x_steps + block.first_step + row * block.steps,
           .x_steps_stride = block.steps,
           .w = w,
           .sums = buffers_.sums + row * stride,
           .sums_stride = stride});
    }
  }

  void multiply_strips(const MixedBlock& block, int64_t first, int64_t columns,
                       int64_t stride) const {
    const MixedGroup& group = *block.group;
    const int64_t width = kernels_.blocking.strip_panels * kPanelRows;
    const int64_t slice_steps = block.slice_depth / block.step;
    const auto region = [&](int64_t column, int64_t slice) -> Region {
      const int64_t k = slice * block.slice_depth;
      return {first + column, std::min(width, group.n - first - column), k,
              std::min(block.slice_depth, group.k - k), block.step};
    };
    StripArgs args{};
    args.x_steps_stride = block.steps, args.rows = block.rows, args.sums_stride = stride;
    args.w = buffers_.staged;
    if (!group.ws.zero.data) args.w.zero_points = nullptr;
    for (int64_t slice = 0; slice < block.slices; ++slice) {
      args.x = x_slice(block, slice), args.accumulate = slice > 0;
      args.x_steps = buffers_.x_steps + block.first_step + slice * slice_steps;
      for (int64_t column = 0; column < columns; column += width) {
        const Panels w = panels_of(all_, group.ws, region(column, slice), buffers_.repacked);
        args.w.steps = w.steps, args.w.step_runs = w.step_runs;
        own_.stage(w, args.w);
        // After a task's last strip comes the first of the next task.
        const Region next = column + width < columns   ? region(column + width, slice)
                            : slice + 1 < block.slices ? region(0, slice + 1)
                                                       : region(block.task_columns, 0);
        const bool fetches = is_in_panels(group.ws) && next.rows > 0;
        args.next = fetches ? panels_of(all_, group.ws, next, nullptr) : Panels{};
        args.next_code_bytes = fetches * kPanelRows * bytes_of(problem_.w_dtype, next.depth);
        args.sums = buffers_.sums + column;
        kernels_.multiply_strip(args);
      }
    }
  }

  const Kernels& all_;
  const MixedKernels& kernels_;
  const MixedElementKernels& own_;
  const GemmProblem& problem_;
  const MixedBuffers& buffers_;
};

}  // namespace

void mixed_gemm(const Kernels& all, const GemmProblem& problem, const Launch& launch) {
  mixed_gemm(all, problem, list_mixed_groups(problem, launch), launch);
}

void mixed_gemm(const Kernels& all, const GemmProblem& problem,
                const std::vector<MixedGroup>& groups, const Launch& launch) {
  const MixedKernels& kernels = problem.mixed->x_in_int8 ? all.mixed.integers : all.mixed.floats;
  const MixedPlan plan = plan_mixed(groups, kernels, launch.choice, launch.threads);
  if (launch.explainer) return (*launch.explainer)(step_of(plan));
  const Scratch scratch(MixedBuffers(plan, kernels.blocking, nullptr, plan.threads - 1).bytes);
  TaskQueue queue(plan.threads);
  run_team(plan.threads, [&](Worker thread) {
    const MixedBuffers buffers(plan, kernels.blocking, scratch.data(), thread.index);
    const MixedWorker worker(all, kernels, problem, buffers);
    bool began_strips = false;
    for (const MixedPass& pass : plan.passes) {
      if (&pass != plan.passes.data()) thread.wait_for_team();
      if (thread.index == 0) queue.reset(pass.tasks);
      for (int64_t i = thread.share_begin(pass.units); i < thread.share_end(pass.units); ++i) {
        const MixedBlock& block = find_block(pass, &MixedBlock::first_unit, i);
        worker.arrange(block, i - block.first_unit);
      }
      thread.wait_for_team();
      queue.drain(thread, [&](int64_t task) {
        const MixedBlock& block = find_block(pass, &MixedBlock::first_task, task);
        if (!block.is_direct && kernels.begin_strips && !std::exchange(began_strips, true)) {
          kernels.begin_strips(block.step / kRun);
        }
        worker.run(block, task - block.first_task);
      });
    }
    if (began_strips) kernels.end_strips();
  });
}

}  // namespace genai_ops::cpu
