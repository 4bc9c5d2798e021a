// Prepares rows of x for the micro-kernels.
#include <numeric>

#include "cpu_ops/gemm/context.h"
#include "cpu_ops/quantize/encoder.h"

namespace genai_ops::cpu {
namespace {

// One unit's rows of x, as they are to be multiplied. Records their scales.
Strip scaled_rows(const Context& context, const Block& block, int64_t first) {
  const GemmProblem& problem = context.problem;
  const GemmGroup& group = *block.group;
  const int64_t row = block.first_row + first;
  const int64_t count = std::min(block.unit_rows, block.rows - first);
  float* const scales = context.buffers.x_scales + block.first_scale + first;
  const int64_t stride = block.padded_rows();
  // Two small scales and a sum without its unit could meet in a subnormal.
  const float factor = context.scales_vary_along_k(block) ? context.unit() : problem.epilogue.scale;
  for (int64_t depth = 0; count < block.unit_rows && depth < block.depth_blocks; ++depth) {
    std::fill(scales + depth * stride + count, scales + depth * stride + block.unit_rows, 0.0f);
  }

  if (!problem.prologue.quantize) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t band = (row + i) / problem.blocks.x_rows;
      for (int64_t depth = 0; depth < block.depth_blocks; ++depth) {
        scales[depth * stride + i] =
            group.x_scale.data ? group.x_scale.get(band, depth) * factor : factor;
      }
    }
    return {plain_rows(group.x.data, group.x.row_bytes, problem.x_dtype), row, count, group.k};
  }
  const Encoder encoder(context.quantize_kernels, problem.x_dtype, problem.w_dtype,
                        *problem.prologue.quantize, largest_of(problem.w_dtype));
  const int64_t run = problem.blocks.depth ? problem.blocks.depth : std::max<int64_t>(group.k, 1);
  uint8_t* const codes = context.buffers.codes;
  for (int64_t i = 0; i < count; ++i) {
    encoder.quantize(
        {{group.x.row(row + i), 0}, {codes + i * group.k, 0}, 1, group.k, group.x.row_bytes}, run,
        [&](int64_t depth, float scale) { scales[depth * stride + i] = scale * factor; });
  }
  return {plain_rows(codes, group.k, problem.w_dtype), 0, count, group.k};
}

// Modulo 2^32, like the products that they correct.
void sum_rows(const Strip& x, uint32_t* sums) {
  for (int64_t i = 0; i < x.count; ++i) {
    const auto* row = reinterpret_cast<const int8_t*>(x.rows.row(x.first + i));
    sums[i] = std::accumulate(row, row + x.depth, uint32_t{0});
  }
}

// Writes `height` of a strip's rows as [word][row].
void interleave(const GemmKernels& kernels, Word* strip, int64_t words, int64_t height, Word* out) {
  const int64_t lanes = kernels.blocking.lanes, stride = kernels.blocking.strip_stride();
  // Each row of a square overwrites the spare lanes of the one before. Those of the very last
  // would fall on another thread's unit.
  const int64_t direct = height == lanes ? words : words - lanes;
  for (int64_t word = 0; word < direct; word += lanes) {
    kernels.transpose(strip + word, stride, out + word * height, height);
  }
  if (direct == words) return;
  Word last[kWidestVector * kWidestVector];
  kernels.transpose(strip + direct, stride, last, height);
  std::copy_n(last, lanes * height, out + direct * height);
}

}  // namespace

void widen_x(const Context& context, const Block& block, int64_t unit) {
  const GemmKernels& kernels = context.kernels;
  const Buffers& buffers = context.buffers;
  const Strip x = scaled_rows(context, block, unit * block.unit_rows);
  if (context.w_offset(block))
    sum_rows(x, buffers.x_sums + block.first_scale + unit * block.unit_rows);
  const auto widen = kernels.widen_x[context.x_dtype()];
  Word* const out = buffers.x + block.first_word;
  if (block.kernel == MicroKernel::dot) {
    Word* const row = out + unit * block.row_words;
    widen(x, row, 0);
    if (const auto arrange = kernels.arrange_x[context.problem.w_dtype]) {
      arrange(row, context.words_in(x.depth));
    }
    return;
  }

  const int64_t height = block.unit_rows, stride = kernels.blocking.strip_stride();
  const bool stays_in_rows = block.kernel == MicroKernel::bands || height == 1;
  // A panel kernel never reads the rows past the last.
  if (block.is_along_m())
    std::fill(buffers.strip + x.count * stride, buffers.strip + height * stride, 0);
  for (int64_t k = 0; k < x.depth; k += context.strip_depth()) {
    const Strip part = slice(x, k, context.strip_depth());
    const int64_t words = context.words_in(part.depth);
    Word* const place =
        block.kernel == MicroKernel::stream
            ? out + (unit * block.row_words + context.words_in(k)) * height
            : out + context.words_in(k) * block.padded_rows() + unit * words * height;
    if (stays_in_rows) {
      widen(part, place, words);
    } else {
      widen(part, buffers.strip, stride);
      interleave(kernels, buffers.strip, words, height, place);
    }
  }
}

}  // namespace genai_ops::cpu
