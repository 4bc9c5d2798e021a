#include "gpu_ops/gemm/copies.h"

#include "gpu_ops/elements.h"
#include "gpu_ops/wave.h"

namespace genai_ops::gpu {
namespace {

constexpr int kThreads = 256;

// Each row of blocks takes a group. The groups share about as many blocks as fill a GPU.
Grid grid_for(int64_t items_in_a_group, int64_t groups) {
  return {std::min(ceil_div(items_in_a_group, kThreads), ceil_div(4096, groups)), groups};
}

// Calls body(row, column) for this thread's share of a matrix.
template <class Body>
GENAI_DEVICE void for_share(int64_t rows, int64_t columns, const Body& body) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < rows * columns;
       i += gridDim.x * kThreads) {
    const int64_t row = uint64_t(i) / uint64_t(columns);
    body(row, i - row * columns);
  }
}

// Calls body(the group in `from`, the group in `to`) for this block's groups that multiply.
template <class Body>
GENAI_DEVICE void for_groups(const GroupedGemm& from, const GroupedGemm& to, const Body& body) {
  for (int64_t index = blockIdx.y; index < from.grouping.count; index += gridDim.y) {
    const Span span = span_of(from, index);
    const GemmGroup group = from.group(index, span);
    if (group.m > 0 && group.n > 0 && group.k > 0) body(group, staged_group(to, index, span));
  }
}

GENAI_DEVICE float scale_at(const Scales& scales, int64_t block_rows, int64_t block_depth,
                            int64_t row, int64_t k) {
  return scales.get(row / block_rows, block_depth ? k / block_depth : 0);
}

template <bool kIsW>
GENAI_KERNEL(kThreads, 1)
void operand_kernel(GroupedGemm from, GroupedGemm to, WeightLayout layout) {
  const Dtype source = kIsW ? from.w_dtype : from.x_dtype, target = kIsW ? to.w_dtype : to.x_dtype;
  const Fp8Format format = fp8_format(source);
  for_groups(from, to, [&](const GemmGroup& given, const GemmGroup& staged) {
    const Matrix in = kIsW ? given.w : given.x, out = kIsW ? staged.w : staged.x;
    const int64_t size = size_of(source), chunks = round_up(given.k, kStagedDepth) * size / kChunk;
    for_share(kIsW ? given.n : given.m, chunks, [&](int64_t row, int64_t index) {
      const int64_t byte = index * kChunk;
      // Every layout keeps a chunk's bytes together.
      Chunk chunk =
          load_chunk(in.data + layout.offset(in.row_bytes, row, byte), given.k * size - byte);
      if (size_of(target) == size) {
#pragma unroll
        for (uint32_t& word : chunk.words) word = source == target ? word : fn_as_fnuz(word);
        chunk.store(out.row(row) + byte);
      } else if (source == Dtype::f16) {
        Elements<kChunk / 2, Dtype::f32> values{};
#pragma unroll
        for (int i = 0; i < kChunk / 2; ++i) {
          values.set(i, bits_of(f16_value(chunk.words[i / 2] >> i % 2 * 16)));
        }
        values.store(out.row(row) + byte * 2);
      } else if (target == Dtype::bf16) {
        Elements<kChunk, Dtype::bf16> values{};
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
          values.set(i, bits_of(fp8_value(format, chunk.get(i))) >> 16);
        values.store(out.row(row) + byte * size_of(Dtype::bf16));
      } else {
        const float scale =
            scale_at(kIsW ? given.w_scale : given.x_scale,
                     kIsW ? from.blocks.w_rows : from.blocks.x_rows, from.blocks.depth, row, byte);
        Elements<kChunk, Dtype::f32> values{};
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          // The padding stays zero under an infinite scale.
          values.set(i, byte + i < given.k ? bits_of(fp8_value(format, chunk.get(i)) * scale) : 0);
        }
        values.store(out.row(row) + byte * size_of(Dtype::f32));
      }
    });
  });
}

GENAI_KERNEL(kThreads, 1) void vectors_kernel(GroupedGemm from, GroupedGemm to, Vectors which) {
  for_groups(from, to, [&](const GemmGroup& given, const GemmGroup& staged) {
    const int64_t along = to.blocks.along(given.k);
    const auto copy = [&](const Scales& in, int64_t in_rows, uint8_t* out, int64_t out_rows,
                          int64_t rows) {
      for_share(ceil_div(rows, out_rows), along, [&](int64_t row, int64_t block) {
        reinterpret_cast<float*>(out)[row * along + block] =
            scale_at(in, in_rows, from.blocks.depth, row * out_rows, block * to.blocks.depth);
      });
    };
    if (which.x_scale) {
      copy(given.x_scale, from.blocks.x_rows, staged.x_scale.data, to.blocks.x_rows, given.m);
    }
    if (which.w_scale) {
      copy(given.w_scale, from.blocks.w_rows, staged.w_scale.data, to.blocks.w_rows, given.n);
    }
    float* const bias = reinterpret_cast<float*>(const_cast<uint8_t*>(staged.bias));
    for_share(which.bias, given.n, [&](int64_t, int64_t column) {
      bias[column] = read_float(given.bias, from.bias_dtype, column);
    });
  });
}

GENAI_KERNEL(kThreads, 1) void pack_kernel(PackProblem p, int64_t rows, int64_t stride) {
  for_share(rows, stride / kChunk, [&](int64_t row, int64_t index) {
    const int64_t byte = index * kChunk, left = row < p.n ? bytes_of(p.dtype, p.k) - byte : 0;
    uint8_t *const packed = p.packed + p.layout.offset(stride, row, byte), *const plain =
                                                                               p.plain.row(row) +
                                                                               byte;
    Chunk chunk = load_chunk(p.unpacks ? packed : plain, left);
#pragma unroll
    for (uint32_t& word : chunk.words) {
      if (p.layout.halved) word = p.unpacks ? fnuz_as_fn(word) : fn_as_fnuz(word);
    }
    if (!p.unpacks) return chunk.store(packed);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < left) plain[i] = chunk.get(i);
    }
  });
}

// For the layouts that keep fewer bytes of a row together than a chunk has.
GENAI_KERNEL(kThreads, 1) void pack_bytes_kernel(PackProblem p, int64_t rows, int64_t stride) {
  for_share(rows, stride, [&](int64_t row, int64_t byte) {
    const bool exists = row < p.n && byte < bytes_of(p.dtype, p.k);
    uint8_t& packed = p.packed[p.layout.offset(stride, row, byte)];
    if (!p.unpacks) packed = exists ? p.plain.row(row)[byte] : 0;
    if (p.unpacks && exists) p.plain.row(row)[byte] = packed;
  });
}

GENAI_DEVICE void fill(const GroupedGemm& gemm, const GemmGroup& group) {
  const int64_t bytes = group.n * size_of(gemm.y_dtype);
  if (!group.bias &&
      (reinterpret_cast<intptr_t>(group.y.data) | group.y.row_bytes | bytes) % kChunk == 0) {
    return for_share(group.m, bytes / kChunk, [&](int64_t row, int64_t index) {
      Chunk{}.store(group.y.row(row) + index * kChunk);
    });
  }
  for_share(group.m, group.n, [&](int64_t row, int64_t column) {
    const float value = group.bias ? read_float(group.bias, gemm.bias_dtype, column) : 0;
    write_bits(group.y.row(row), gemm.y_dtype, column, rounded_bits(gemm.y_dtype, value));
  });
}

// Takes the groups from `first` on, where the one past the last stands for the rows that none uses.
GENAI_KERNEL(kThreads, 1)
void fill_kernel(GroupedGemm gemm, int64_t first, int64_t end, int32_t* clamp_flag) {
  const Grouping& grouping = gemm.grouping;
  for (int64_t index = first + blockIdx.y; index < end; index += gridDim.y) {
    if (index == grouping.count) {
      const int64_t used = start_of(grouping.sizes, grouping.cumulative, index, gemm.total());
      return fill(gemm, gemm.rest(0, {0, used}));
    }
    const Span span = span_of(gemm, index, clamp_flag);
    if (const GemmGroup group = gemm.group(index, span); group.k == 0) fill(gemm, group);
    if (grouping.axis == GroupAxis::padded_m && grouping.zero_rest)
      fill(gemm, gemm.rest(index, span));
  }
}

}  // namespace

void copy_operand(const Queue& queue, const GroupedGemm& from, const GroupedGemm& to, bool is_w,
                  WeightLayout layout) {
  const int64_t chunks = ceil_div(from.whole.k, kChunk) * (is_w ? from.whole.n : from.whole.m);
  launch(queue, is_w ? "copy w" : "copy x", is_w ? operand_kernel<true> : operand_kernel<false>,
         grid_for(chunks, from.grouping.count), kThreads, from, to, layout);
}

void copy_vectors(const Queue& queue, const GroupedGemm& from, const GroupedGemm& to,
                  Vectors which) {
  const int64_t values = std::max(from.whole.m * to.blocks.along(from.whole.k), from.whole.n);
  launch(queue, "copy scales and bias", vectors_kernel, grid_for(values, from.grouping.count),
         kThreads, from, to, which);
}

void pack(const Queue& queue, const PackProblem& p) {
  const int64_t rows = p.layout.padded_rows(p.n), stride = p.layout.row_bytes(p.dtype, p.k);
  launch(queue, "pack", p.layout.depth < kChunk ? pack_bytes_kernel : pack_kernel,
         grid_for(ceil_div(rows * stride, kChunk), 1), kThreads, p, rows, stride);
}

void fill_idle_results(const Queue& queue, const GroupedGemm& gemm) {
  const Grouping& grouping = gemm.grouping;
  const bool in_groups = gemm.whole.k == 0 || grouping.axis == GroupAxis::k ||
                         (grouping.axis == GroupAxis::padded_m && grouping.zero_rest);
  const int64_t first = in_groups ? 0 : grouping.count;
  const int64_t end = grouping.count + (grouping.axis == GroupAxis::m && grouping.zero_rest);
  if (first == end) return;
  // Rows after the last group are rare, so few blocks look for them.
  const int64_t chunks = ceil_div(gemm.whole.m * gemm.whole.n, in_groups ? kChunk : 16 * kChunk);
  launch(queue, "fill idle results", fill_kernel, grid_for(chunks, end - first), kThreads, gemm,
         first, end, queue.clamp_flag());
}

}  // namespace genai_ops::gpu
