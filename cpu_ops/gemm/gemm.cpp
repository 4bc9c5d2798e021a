// The one GEMM loop nest. In each pass the team widens some rows of x, then shares out tasks that
// multiply them by rows of w. Weights are widened a strip at a time, or in registers.
#include <algorithm>
#include <cstring>

#include "cpu_ops/gemm/select.h"
#include "cpu_ops/gemm/workspace.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"
#include "cpu_ops/quantize/scale.h"

namespace genai_ops::cpu {
namespace {

Rows plain_rows(const uint8_t* data, int64_t row_bytes, Dtype dtype) {
  return {data, kPackRows * row_bytes, row_bytes, kStep * size_of(dtype)};
}

Rows packed_rows(const uint8_t* data, int64_t k) {
  return {data, kPackRows * round_up(k, kPackDepth), kPackDepth, kPackRows * kPackDepth};
}

// The part of a strip that starts at element `k`, a multiple of kStep, and is at most `depth` deep.
Strip slice(Strip strip, int64_t k, int64_t depth) {
  strip.rows.data += k / kStep * strip.rows.step_bytes;
  strip.depth = std::min(depth, strip.depth - k);
  return strip;
}

// The block that holds a unit or a task of a pass.
const Block& find_block(const Pass& pass, int64_t Block::* first, int64_t index) {
  const auto starts_later = [&](int64_t i, const Block& block) { return i < block.*first; };
  return std::upper_bound(pass.blocks.begin(), pass.blocks.end(), index, starts_later)[-1];
}

// One thread's part of a call.
class GemmWorker {
 public:
  GemmWorker(const Kernels& kernels, const GemmProblem& problem, const Buffers& buffers)
      : kernels_(kernels),
        blocking_(kernels.blocking),
        problem_(problem),
        buffers_(buffers),
        x_dtype_(problem.quantize_x ? problem.w_dtype : problem.x_dtype),
        strip_depth_(blocking_.strip_words * blocking_.elements_per_word) {}

  ~GemmWorker() {
    if (began_tiles_) kernels_.end_tiles();
  }

  // Dot kernels read x as [row][word]. Tile kernels read [slice of K][panel][word][lane].
  void widen_x(const Block& block, int64_t unit) const {
    const Strip x = scaled_rows(block, unit * block.unit_rows);
    Word* const out = buffers_.x + block.first_word;
    if (!block.tiled) return kernels_.widen[x_dtype_](x, out + unit * block.row_words, 0);

    const int64_t lanes = blocking_.lanes, stride = blocking_.strip_stride();
    std::fill(buffers_.strip + x.count * stride, buffers_.strip + lanes * stride, 0);
    for (int64_t k = 0; k < x.depth; k += strip_depth_) {
      const Strip part = slice(x, k, strip_depth_);
      const int64_t words = words_in(part.depth);
      kernels_.widen[x_dtype_](part, buffers_.strip, stride);
      Word* const panel = out + words_in(k) * block.padded_rows() + unit * words * lanes;
      for (int64_t word = 0; word < words; word += lanes) {
        kernels_.transpose(buffers_.strip + word, stride, panel + word * lanes, lanes);
      }
    }
  }

  void run_task(const Block& block, int64_t task) {
    const GemmGroup& group = *block.group;
    const int64_t first = task * block.task_columns;
    Strip w{plain_rows(group.w.data, group.w.row_bytes, problem_.w_dtype), first,
            std::min(block.task_columns, group.n - first), group.k};
    if (problem_.w_packed) {
      w.rows = packed_rows(group.w.data, group.k);
      w.depth = round_up(group.k, kPackDepth);
    }
    load_columns(block, w);
    if (block.tiled) {
      multiply_tiles(block, w);
      finish_tiles(block, w);
    } else {
      multiply_dots(block, w);
      for (int64_t row = 0; row < block.rows; ++row) {
        finish_row(block, w, row, buffers_.sums + row * padded_columns(block, blocking_));
      }
    }
  }

 private:
  int64_t words_in(int64_t depth) const {
    return round_up(depth, kStep) / blocking_.elements_per_word;
  }

  // One unit's rows of x, quantized if the problem asks for that. Records their scales.
  Strip scaled_rows(const Block& block, int64_t first) const {
    const GemmGroup& group = *block.group;
    const int64_t row = block.first_row + first;
    const int64_t count = std::min(block.unit_rows, block.rows - first);
    const Rows x = plain_rows(group.x.data, group.x.row_bytes, problem_.x_dtype);
    float* const scales = buffers_.x_scales + block.first_scale + first;
    if (!problem_.quantize_x) {
      for (int64_t i = 0; i < count; ++i) {
        scales[i] = group.x_scale ? read<float>(group.x_scale, row + i) : 1.0f;
      }
      return {x, row, count, group.k};
    }
    for (int64_t i = 0; i < count; ++i) {
      const float amax = kernels_.amax[problem_.x_dtype](x.row(row + i), group.k);
      scales[i] = row_scale(amax, kDefaultAmaxFloor, kNoCap, x_dtype_);
      kernels_.encode[problem_.x_dtype][x_dtype_]({.x = x.row(row + i),
                                                   .q = buffers_.codes + i * group.k,
                                                   .count = group.k,
                                                   .scale = scales[i],
                                                   .amax = amax,
                                                   .next_x = x.row(row + i + 1),
                                                   .key = 0});
    }
    return {plain_rows(buffers_.codes, group.k, x_dtype_), 0, count, group.k};
  }

  // The scales and bias of a task's columns, as fp32 and padded to whole vectors.
  void load_columns(const Block& block, const Strip& w) const {
    const GemmGroup& group = *block.group;
    std::fill_n(buffers_.w_scales, padded_columns(block, blocking_), 1.0f);
    std::fill_n(buffers_.bias, padded_columns(block, blocking_), 0.0f);
    if (group.w_scale) {
      std::memcpy(buffers_.w_scales, group.w_scale + w.first * sizeof(float),
                  w.count * sizeof(float));
    }
    if (group.bias) {
      kernels_.to_float[problem_.bias_dtype](group.bias + w.first * size_of(problem_.bias_dtype),
                                             buffers_.bias, w.count);
    }
  }

  void multiply_dots(const Block& block, const Strip& w) const {
    const int64_t stride = padded_columns(block, blocking_);
    const int64_t at_once = ceil_div(block.rows, ceil_div(block.rows, blocking_.dot_rows));
    // Rows that do not fit the registers take a second turn, while the weights are still in cache.
    const int64_t width = at_once == block.rows ? w.count : kDotColumns;
    std::fill_n(buffers_.sums, block.rows * stride, 0.0f);
    for (int64_t column = 0; column < w.count; column += width) {
      for (int64_t row = 0; row < block.rows; row += at_once) {
        kernels_.dot[std::min(at_once, block.rows - row) - 1][problem_.w_dtype](
            {.x = buffers_.x + block.first_word + row * block.row_words,
             .x_stride = block.row_words,
             .w = {w.rows, w.first + column, std::min(width, w.count - column), w.depth},
             .sums = buffers_.sums + row * stride + column,
             .sums_stride = stride});
      }
    }
  }

  // Leaves the sums as [panel][column][lane].
  void multiply_tiles(const Block& block, const Strip& w) {
    if (kernels_.begin_tiles && !began_tiles_) {
      kernels_.begin_tiles();
      began_tiles_ = true;
    }
    const int64_t lanes = blocking_.lanes, panels = block.units();
    const int64_t strips = ceil_div(w.count, blocking_.strip_rows);
    const int64_t stride = blocking_.strip_stride();
    TileArgs args{};
    args.w = buffers_.strip;
    args.sums_stride = padded_columns(block, blocking_) * lanes;
    // Whatever no tile writes is read by the transposition, and must not be a slow subnormal.
    const int64_t written = w.depth ? strips * blocking_.strip_rows * lanes : 0;
    for (float* sums = buffers_.sums; sums < buffers_.sums + panels * args.sums_stride;
         sums += args.sums_stride) {
      std::fill(sums + written, sums + args.sums_stride, 0.0f);
    }

    const Word* x_slice = buffers_.x + block.first_word;
    Strip now = strip_of(block, w, 0, 0);
    for (int64_t k = 0; k < w.depth; k += strip_depth_) {
      const int64_t next_k = k + strip_depth_ < w.depth ? k + strip_depth_ : 0;
      args.words = words_in(now.depth);
      args.accumulate = k > 0;
      const int64_t panel_words = args.words * lanes;
      for (int64_t strip = 0; strip < strips; ++strip) {
        kernels_.widen[problem_.w_dtype](now, buffers_.strip, stride);
        std::fill(buffers_.strip + now.count * stride,
                  buffers_.strip + blocking_.strip_rows * stride, 0);
        // After a task's last strip comes the first of the next task.
        now = strip + 1 < strips ? strip_of(block, w, strip + 1, k)
                                 : strip_of(block, w, next_k ? 0 : strips, next_k);
        args.next_w = now;
        float* const sums = buffers_.sums + strip * blocking_.strip_rows * lanes;
        for (int64_t panel = 0; panel < panels; panel += kMaxTilePanels) {
          args.x = x_slice + panel * panel_words;
          args.sums = sums + panel * args.sums_stride;
          kernels_.tile[std::min<int64_t>(kMaxTilePanels, panels - panel) - 1](args);
          args.next_w.count = 0;
        }
      }
      x_slice += panels * panel_words;
    }
  }

  // Empty past the last row of w.
  Strip strip_of(const Block& block, Strip w, int64_t strip, int64_t k) const {
    w.first += strip * blocking_.strip_rows;
    w.count = std::clamp<int64_t>(block.group->n - w.first, 0, blocking_.strip_rows);
    return slice(w, k, strip_depth_);
  }

  void finish_tiles(const Block& block, const Strip& w) const {
    const int64_t lanes = blocking_.lanes, columns = padded_columns(block, blocking_);
    for (int64_t first = 0; first < block.rows; first += lanes) {
      for (int64_t column = 0; column < w.count; column += lanes) {
        kernels_.transpose(buffers_.sums + first * columns + column * lanes, lanes,
                           buffers_.squares + column, columns);
      }
      for (int64_t row = first; row < std::min(first + lanes, block.rows); ++row) {
        finish_row(block, w, row, buffers_.squares + (row - first) * columns);
      }
    }
  }

  void finish_row(const Block& block, const Strip& w, int64_t row, const float* sums) const {
    const Matrix& y = block.group->y;
    kernels_.finish[problem_.y_dtype](
        {.sums = sums,
         .w_scale = buffers_.w_scales,
         .bias = buffers_.bias,
         .unit = kernels_.unit[x_dtype_] * kernels_.unit[problem_.w_dtype],
         .x_scale = buffers_.x_scales[block.first_scale + row],
         .y = y.data + (block.first_row + row) * y.row_bytes + w.first * size_of(problem_.y_dtype),
         .count = w.count});
  }

  const Kernels& kernels_;
  const Blocking& blocking_;
  const GemmProblem& problem_;
  const Buffers buffers_;
  const Dtype x_dtype_;  // As it is multiplied.
  const int64_t strip_depth_;
  bool began_tiles_ = false;
};

}  // namespace

void gemm(const Kernels& kernels, const GemmProblem& problem, int threads) {
  const Plan plan = select(problem, kernels.blocking, threads);
  const Workspace workspace(problem, plan, kernels.blocking);
  TaskQueue queue(plan.threads);
  run_team(plan.threads, [&](Worker thread) {
    GemmWorker worker(kernels, problem, workspace.for_thread(thread.index));
    for (const Pass& pass : plan.passes) {
      if (&pass != plan.passes.data()) thread.wait_for_team();
      if (thread.index == 0) queue.reset(pass.tasks);
      for (int64_t i = thread.share_begin(pass.units); i < thread.share_end(pass.units); ++i) {
        const Block& block = find_block(pass, &Block::first_unit, i);
        worker.widen_x(block, i - block.first_unit);
      }
      thread.wait_for_team();
      queue.drain(thread, [&](int64_t task) {
        const Block& block = find_block(pass, &Block::first_task, task);
        worker.run_task(block, task - block.first_task);
      });
    }
  });
}

}  // namespace genai_ops::cpu
