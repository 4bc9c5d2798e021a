// The one GEMM loop nest. In each pass the team widens some rows of x, then shares out tasks that
// multiply them by rows of w. Weights are widened a strip at a time, or in registers.
#include <cstring>
#include <utility>

#include "cpu_ops/gemm/context.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

const GemmKernels& kernels_for(const Kernels& all, const GemmProblem& problem,
                               std::span<const GemmGroup> groups) {
  const Dtype w_dtype = problem.w_dtype;
  if (is_in_wide_panels(problem.w_layout)) return *all.for_bytes(w_dtype).in_panels;
  if (w_dtype == Dtype::i8) return all.integers;
  if (w_dtype == Dtype::f16) return all.fp16;
  const auto has_several_rows = [](const GemmGroup& group) { return group.m > 1; };
  return std::ranges::any_of(groups, has_several_rows) ? all.floats : all.one_row_floats;
}

// Multiplies the widened rows of a block by a range of the rows of w, and writes that part of y.
class Task {
 public:
  Task(const Context& context, const Block& block, int64_t index)
      : context_(context),
        kernels_(context.kernels),
        problem_(context.problem),
        buffers_(context.buffers),
        block_(block),
        group_(*block.group),
        columns_(padded_columns(block, kernels_.blocking)),
        w_{plain_rows(group_.w.data, group_.w.row_bytes, problem_.w_dtype),
           index * block.task_columns,
           std::min(block.task_columns, group_.n - index * block.task_columns), group_.k} {
    if (problem_.w_layout == k4x64) {
      w_.depth = round_up(group_.k, kStep);
      w_.rows = {group_.w.data, kPackRows * w_.depth, kStep, kPackRows * kStep};
    } else if (is_shuffled()) {
      w_.rows = {group_.w.data, 0, 0, kShuffleSide * kStep};  // Only `unshuffled` can find a row.
    }
  }

  void run() {
    if (group_.k == 0 && !group_.bias) {
      for (int64_t row = 0; row < block_.rows; ++row) {
        std::memset(y_row(row), 0, w_.count * size_of(problem_.epilogue.y_dtype));
      }
      return;
    }
    load_columns();
    if (block_.is_along_m()) {
      clear_unwritten_sums();
      block_.kernel == MicroKernel::stream ? multiply_streams() : multiply_tiles();
      store_tiles();
    } else {
      block_.is_along_n() ? multiply_panels() : multiply_dots();
      for (int64_t row = 0; row < block_.rows; ++row)
        store_row(row, buffers_.sums + row * columns_);
    }
  }

 private:
  bool is_shuffled() const { return problem_.w_layout == kPreshuffled; }

  uint8_t* y_row(int64_t row) const {
    return group_.y.row(block_.first_row + row) + w_.first * size_of(problem_.epilogue.y_dtype);
  }

  // The scales and bias of the task's columns, padded to whole vectors.
  void load_columns() {
    std::fill_n(buffers_.w_scales, columns_, 1.0f);
    std::fill_n(buffers_.bias, columns_, 0.0f);
    if (group_.bias) {
      kernels_.to_float[problem_.epilogue.bias_dtype](
          group_.bias + w_.first * size_of(problem_.epilogue.bias_dtype), buffers_.bias, w_.count);
    }
    if (!group_.w_scale.data) return;
    const bool varies = context_.scales_vary_along_k(block_);
    const int64_t height = problem_.blocks.w_rows;
    const uint8_t* scale = group_.w_scale.at(w_.first / height);
    for (int64_t i = 0, next = height - w_.first % height; i < columns_; ++i) {
      if (i == next && i < w_.count) scale += group_.w_scale.row_bytes, next += height;
      if (varies) {
        buffers_.w_scale_rows[i] = scale;
      } else {
        buffers_.w_scales[i] = read<float>(scale);
      }
    }
  }

  DepthScales depth_scales(int64_t row, int64_t column) const {
    if (!context_.scales_vary_along_k(block_)) return {};
    return {buffers_.x_scales + block_.first_scale + row, block_.padded_rows(),
            buffers_.w_scale_rows + column, group_.w_scale.depth_bytes};
  }

  // A strip that kernels can read: the same one, or a plain copy of a preshuffled one.
  Strip unshuffled(const Strip& strip) const {
    if (!is_shuffled()) return strip;
    const int64_t band_bytes = kShuffleSide * group_.k, depth = strip.depth;
    for (int64_t i = 0; i < strip.count; ++i) {
      const int64_t row = strip.first + i;
      const uint8_t* from =
          strip.rows.data + row / kShuffleSide * band_bytes + row % kShuffleSide * kShuffleSide;
      uint8_t* const to = buffers_.unshuffled + i * depth;
      for (int64_t k = 0; k < depth; k += kShuffleSide) {
        __builtin_prefetch(from + k * kShuffleSide + band_bytes, 0, 2);
        std::memcpy(to + k, from + k * kShuffleSide, kShuffleSide);
      }
    }
    return {plain_rows(buffers_.unshuffled, depth, problem_.w_dtype), 0, strip.count, depth};
  }

  void multiply_dots() const {
    const int64_t rows = block_.rows;
    const int64_t at_once = ceil_div(rows, ceil_div(rows, kernels_.blocking.dot_rows));
    // Rows that do not fit the registers take a second turn, while the weights are still in cache.
    const int64_t width = is_shuffled() ? kShuffleSide : at_once == rows ? w_.count : kDotColumns;
    std::fill_n(buffers_.sums, rows * columns_, 0.0f);
    for (int64_t column = 0; column < w_.count; column += width) {
      const Strip w =
          unshuffled({w_.rows, w_.first + column, std::min(width, w_.count - column), w_.depth});
      for (int64_t row = 0; row < rows; row += at_once) {
        kernels_.dot[std::min(at_once, rows - row) - 1][problem_.w_dtype](
            {.x = buffers_.x + block_.first_word + row * block_.row_words,
             .x_stride = block_.row_words,
             .w = w,
             .sums = buffers_.sums + row * columns_ + column,
             .sums_stride = columns_,
             .scales = depth_scales(row, column),
             .block_steps = problem_.blocks.depth / kStep,
             .leads = kernels_.blocking.leads});
      }
    }
  }

  // While x stays in L2, each panel runs to the end of K, so that w is one stream of memory.
  // Otherwise a slice of x meets all the task's panels.
  void multiply_panels() const {
    const int64_t per_word = kernels_.blocking.elements_per_word;
    const int64_t words = ceil_div(group_.k, per_word), word_bytes = kPanelColumns * per_word;
    const int64_t slice_words = block_.is_sliced() ? kernels_.blocking.strip_words : words;
    const int64_t width = block_.x_stays ? kPanelColumns : w_.count;
    const auto codes_at = [&](int64_t column, int64_t word) {
      return group_.w.data + ((w_.first + column) / kPanelColumns * words + word) * word_bytes;
    };
    const auto multiply = block_.kernel == MicroKernel::bands ? kernels_.panel.multiply_in_bands
                                                              : kernels_.panel.multiply;
    if (words == 0) std::fill_n(buffers_.sums, block_.rows * columns_, 0.0f);
    PanelArgs args{};
    args.rows = block_.rows, args.tile_rows = block_.unit_rows;
    args.staged = buffers_.strip, args.sums_stride = columns_;
    args.block_words = problem_.blocks.depth ? problem_.blocks.depth / per_word : words;
    for (int64_t first = 0; first < w_.count; first += width) {
      const int64_t end = std::min(first + width, w_.count);
      for (int64_t word = 0; word < words; word += slice_words) {
        args.x = buffers_.x + block_.first_word + word * block_.padded_rows();
        args.words = std::min(slice_words, words - word);
        args.x_words = context_.words_in(args.words * per_word);
        args.accumulate = word > 0;
        args.block = word / args.block_words;
        args.block_words_left = (args.block + 1) * args.block_words - word;
        for (int64_t column = first; column < end; column += kPanelColumns) {
          args.w = codes_at(column, word);
          args.sums = buffers_.sums + column;
          args.scales = depth_scales(0, column);
          const bool is_last = column + kPanelColumns >= end;
          const int64_t next = !is_last                     ? word
                               : word + slice_words < words ? word + slice_words
                                                            : 0;
          args.next_w = codes_at(is_last && next ? first : column + kPanelColumns, next);
          args.next_bytes = std::min(slice_words, words - next) * word_bytes;
          multiply(args);
        }
      }
    }
  }

  // Whatever no tile writes is read by the transposition, and must not be a slow subnormal.
  void clear_unwritten_sums() const {
    const int64_t lanes = kernels_.blocking.lanes;
    const int64_t written = w_.depth ? round_up(w_.count, kernels_.blocking.strip_rows) : 0;
    for (int64_t panel = 0; panel < block_.units(); ++panel) {
      float* const sums = buffers_.sums + panel * columns_ * lanes;
      std::fill(sums + written * lanes, sums + columns_ * lanes, 0.0f);
    }
  }

  // Leaves the sums as [panel][column][lane]. Later panels find the strip in L2.
  void multiply_streams() const {
    const int64_t lanes = kernels_.blocking.lanes, width = kernels_.blocking.strip_rows;
    const int64_t panels = block_.units(), x_stride = block_.row_words * lanes;
    for (int64_t column = 0; column < w_.count; column += width) {
      for (int64_t panel = 0; panel < panels; panel += kMaxTilePanels) {
        kernels_.stream[std::min<int64_t>(kMaxTilePanels, panels - panel) - 1][problem_.w_dtype](
            {.x = buffers_.x + block_.first_word + panel * x_stride,
             .x_stride = x_stride,
             .w = {w_.rows, w_.first + column, std::min(width, w_.count - column), w_.depth},
             .sums = buffers_.sums + (panel * columns_ + column) * lanes,
             .sums_stride = columns_ * lanes,
             .scales = depth_scales(panel * lanes, column),
             .block_words = context_.words_in(problem_.blocks.depth)});
      }
    }
  }

  // Leaves the sums as [panel][column][lane].
  void multiply_tiles() const {
    const Blocking& blocking = kernels_.blocking;
    const int64_t lanes = blocking.lanes, panels = block_.units();
    const int64_t strips = ceil_div(w_.count, blocking.strip_rows);
    const int64_t stride = blocking.strip_stride(), strip_depth = context_.strip_depth();
    const int64_t block_words =
        context_.words_in(problem_.blocks.depth ? problem_.blocks.depth : w_.depth);
    TileArgs args{};
    args.block_words = block_words;
    args.x_lines = block_.x_stays ? 0 : ceil_div(kMaxTilePanels * kTileUnroll, strips);
    args.sums_stride = columns_ * lanes;
    args.scales = depth_scales(0, 0);
    const bool spans_blocks = kernels_.tiles_are_matrix_units;
    const DepthScales scales = args.scales;
    const Word* x_slice = buffers_.x + block_.first_word;
    Strip now = strip_of(0, 0);
    for (int64_t k = 0; k < w_.depth; k += strip_depth) {
      const int64_t next_k = k + strip_depth < w_.depth ? k + strip_depth : 0;
      const int64_t words = context_.words_in(now.depth), first_word = context_.words_in(k);
      const int64_t first_block = first_word / block_words;
      args.x_stride = words * lanes;
      args.next_x = next_k ? x_slice + panels * args.x_stride : buffers_.x + block_.first_word;
      for (int64_t strip = 0; strip < strips; ++strip) {
        kernels_.widen_w[problem_.w_dtype](unshuffled(now), buffers_.strip, stride);
        std::fill(buffers_.strip + now.count * stride,
                  buffers_.strip + blocking.strip_rows * stride, 0);
        // After a task's last strip comes the first of the next task.
        now = strip + 1 < strips ? strip_of(strip + 1, k) : strip_of(next_k ? 0 : strips, next_k);
        if (!is_shuffled()) args.next_w = now;
        const int64_t column = strip * blocking.strip_rows;
        for (int64_t panel = 0; panel < panels; panel += kMaxTilePanels) {
          const auto tile = kernels_.tile[std::min<int64_t>(kMaxTilePanels, panels - panel) - 1];
          args.sums = buffers_.sums + panel * args.sums_stride + column * lanes;
          if (scales.x) args.scales.x = scales.x + panel * lanes, args.scales.w = scales.w + column;
          args.block = first_block;
          for (int64_t word = 0; word < words; word += args.words, ++args.block) {
            args.block_words_left = (args.block + 1) * block_words - first_word - word;
            args.words = spans_blocks ? words : std::min(words - word, args.block_words_left);
            args.x = x_slice + panel * args.x_stride + word * lanes;
            args.w = buffers_.strip + word;
            args.accumulate = first_word + word > 0;
            tile(args);
          }
        }
      }
      x_slice += panels * args.x_stride;
    }
  }

  // Empty past the last row of w.
  Strip strip_of(int64_t strip, int64_t k) const {
    Strip w = w_;
    w.first += strip * kernels_.blocking.strip_rows;
    w.count = std::clamp<int64_t>(group_.n - w.first, 0, kernels_.blocking.strip_rows);
    return slice(w, k, context_.strip_depth());
  }

  void store_tiles() const {
    const int64_t lanes = kernels_.blocking.lanes;
    for (int64_t first = 0; first < block_.rows; first += lanes) {
      for (int64_t column = 0; column < w_.count; column += lanes) {
        kernels_.transpose(buffers_.sums + first * columns_ + column * lanes, lanes,
                           buffers_.squares + column, columns_);
      }
      for (int64_t row = first; row < std::min(first + lanes, block_.rows); ++row) {
        store_row(row, buffers_.squares + (row - first) * columns_);
      }
    }
  }

  void store_row(int64_t row, const float* sums) const {
    const bool scaled_already = context_.scales_vary_along_k(block_);
    const int64_t place = block_.first_scale + row;
    kernels_.epilogue[problem_.epilogue.y_dtype](
        {.sums = sums,
         .w_scale = buffers_.w_scales,
         .bias = buffers_.bias,
         .unit = scaled_already ? 1 : context_.unit(),
         .x_scale = scaled_already ? 1 : buffers_.x_scales[place],
         .excess = context_.w_offset(block_) ? kernels_.w_offset * buffers_.x_sums[place] : 0,
         .y = y_row(row),
         .count = w_.count});
  }

  const Context& context_;
  const GemmKernels& kernels_;
  const GemmProblem& problem_;
  const Buffers& buffers_;
  const Block& block_;
  const GemmGroup& group_;
  const int64_t columns_;
  Strip w_;
};

}  // namespace

void gemm(const Kernels& all_kernels, const GemmProblem& problem, const Launch& launch) {
  if (problem.mixed) return mixed_gemm(all_kernels, problem, launch);
  const std::vector<GemmGroup> groups = list_groups(problem, !launch.explainer);
  const GemmKernels& kernels = kernels_for(all_kernels, problem, groups);
  const Plan plan = select(problem, groups, with_choice(kernels.blocking, launch.choice),
                           kernels.panel, launch.threads);
  if (launch.explainer) return (*launch.explainer)(step_of(plan, kernels.blocking));
  const Workspace workspace(problem, plan, kernels.blocking);
  TaskQueue queue(plan.threads);
  run_team(plan.threads, [&](Worker thread) {
    const Context context{kernels, all_kernels.quantize, problem,
                          workspace.for_thread(thread.index)};
    bool began_tiles = false;
    for (const Pass& pass : plan.passes) {
      if (&pass != plan.passes.data()) thread.wait_for_team();
      if (thread.index == 0) queue.reset(pass.tasks);
      for (int64_t i = thread.share_begin(pass.units); i < thread.share_end(pass.units); ++i) {
        const Block& block = find_block(pass, &Block::first_unit, i);
        widen_x(context, block, i - block.first_unit);
      }
      thread.wait_for_team();
      queue.drain(thread, [&](int64_t task) {
        const Block& block = find_block(pass, &Block::first_task, task);
        const bool uses_tiles = block.is_along_m() || block.kernel == MicroKernel::bands;
        if (uses_tiles && kernels.begin_tiles && !std::exchange(began_tiles, true))
          kernels.begin_tiles();
        Task(context, block, task - block.first_task).run();
      });
    }
    if (began_tiles) kernels.end_tiles();
  });
}

}  // namespace genai_ops::cpu
