// The kernels that prepare a mixed-input GEMM: they find its groups, and widen its operands.
#include "gpu_ops/mixed/decode.h"
#include "gpu_ops/mixed/kernels.h"
#include "gpu_ops/mixed/places.h"

namespace genai_ops::gpu {
namespace {

constexpr int kThreads = 256, kRun = kMixedBlockUnit;
using Values = Elements<kRun, Dtype::bf16>;

GENAI_KERNEL(kWave, 1)
void table_kernel(MixedGemm gemm, GroupPlace* places, GroupTable::Band* bands, int64_t band_count,
                  int32_t* clamp_flag) {
  const Grouping& grouping = gemm.grouping;
  int64_t padded = 0, used = 0;
  for_spans(grouping.sizes, grouping.cumulative, grouping.count, gemm.total(), clamp_flag,
            [&](int64_t index, Span span) {
              const int64_t padded_start = sum_before(gemm.padded_size(span.size), padded);
              if (index < grouping.count) {
                GroupPlace place = gemm.place(index, span, padded_start);
                if (!gemm.fits(place)) span.size = place.span.size = 0, *clamp_flag = 1;
                places[index] = place;
              }
              const int32_t count = bands ? ceil_div(span.size, kBandRows) : 0;
              const int64_t first = sum_before(count, used);
              for (int32_t i = 0; i < count; ++i) bands[first + i] = {int32_t(index), i};
            });
  for (int64_t i = used + threadIdx.x; bands && i < band_count; i += kWave) bands[i] = {-1, 0};
}

// Calls body(the group, a row, a run of K), and stores the values that it gives.
template <class Body>
GENAI_DEVICE void for_runs(const MixedGemm& gemm, const GroupTable& table, bool is_w, Span w_rows,
                           Matrix to, int64_t step, const Body& body) {
  for (int64_t index = blockIdx.y; index < gemm.grouping.count; index += gridDim.y) {
    const GroupPlace place = table.place(index);
    const MixedGroup group = gemm.group(place);
    const GroupAxis axis = gemm.grouping.axis;
    uint8_t* const first = to.row(axis == GroupAxis::m && !is_w ? place.span.start : 0) +
                           index * step + (axis == GroupAxis::k ? 2 * place.span.start : 0);
    const uint64_t runs = group.k / kRun, count = (is_w && group.m ? w_rows.size : group.m) * runs;
    for (uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
      const int64_t row = i / runs, run = i - row * runs;
      body(group, w_rows.start + row, run).store(first + row * to.row_bytes + run * sizeof(Values));
    }
  }
}

template <Dtype kElement>
GENAI_DEVICE Values decoded(const Operand& operand, int64_t row, int64_t run, bool is_aligned) {
  using Run = CodeRun<kElement>;
  Packed<Run::kWords, 4> codes;
  if (is_aligned) {
    codes = codes.load(operand.codes.row(row) + run * sizeof(codes));
  } else {
#pragma unroll
    for (int i = 0; i < Run::kWords; ++i) codes.words[i] = operand.word(row, run * Run::kWords + i);
  }
  Values values;
  Run::decode(codes.words, operand,
              ScaleBits::of<kElement>(operand, row, operand.block.quotient(run * kRun)),
              values.words);
  return values;
}

template <Dtype kElement>
GENAI_KERNEL(kThreads, 1)
void w_kernel(MixedGemm gemm, GroupTable table, Span rows, Matrix to, int64_t step,
              bool is_aligned) {
  for_runs(gemm, table, true, rows, to, step,
           [&](const MixedGroup& group, int64_t row, int64_t run) {
             return decoded<kElement>(group.ws, row, run, is_aligned);
           });
}

GENAI_DEVICE Values bf16_run(const uint8_t* row, int64_t run) {
  Values values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values.words[i] =
        read<uint16_t>(row, run * kRun + 2 * i) | read<uint16_t>(row, run * kRun + 2 * i + 1) << 16;
  }
  return values;
}

// What the run is worth once its block is quantized to int8.
GENAI_DEVICE Values rounded_to_int8(const uint8_t* row, int64_t run, int block_runs) {
  uint32_t largest = 0;
  for (int i = 0; i < block_runs; ++i) {
    const Values values = bf16_run(row, (run & -int64_t{block_runs}) + i);
#pragma unroll
    for (int j = 0; j < kRun; ++j) largest = max(largest, values.get(j) & 0x7FFF);
  }
  constexpr ScaleRule kRule = kMultiplyingRule;
  const float factor =
      kRule.factor(float_of(largest << 16), float_of(kInfinityBits), largest_of(Dtype::i8));
  const float scale = kRule.scale(factor);
  Values values = bf16_run(row, run);
  const auto rounded = [&](uint32_t bits) { return rintf(float_of(bits) * factor) * scale; };
#pragma unroll
  for (uint32_t& pair : values.words)
    pair = bf16_pair(rounded(pair << 16), rounded(pair & 0xFFFF0000));
  return values;
}

template <Dtype kElement>
GENAI_KERNEL(kThreads, 1)
void x_kernel(MixedGemm gemm, GroupTable table, Matrix to, int64_t step, bool is_aligned) {
  for_runs(
      gemm, table, false, {}, to, step, [&](const MixedGroup& group, int64_t row, int64_t run) {
        if constexpr (kElement != Dtype::bf16) {
          return decoded<kElement>(group.xs, row, run, is_aligned);
        } else if (gemm.x_dtype == Dtype::bf16) {
          const uint8_t* const x = group.x.row(row);
          return gemm.inputs.x_in_int8 ? rounded_to_int8(x, run, int8_block_of(group.ws) / kRun)
                                       : bf16_run(x, run);
        } else {  // Any FP8, with no block scales.
          const Chunk codes = load_chunk(group.x.row(row) + run * kRun, kRun);
          Values values{};
#pragma unroll
          for (int i = 0; i < kRun; ++i)
            values.set(i, bits_of(fp8_value(fp8_format(gemm.x_dtype), codes.get(i))) >> 16);
          return values;
        }
      });
}

// Each row of blocks takes a group. The groups share about as many blocks as fill a GPU.
Grid grid_for(const MixedGemm& gemm, int64_t rows) {
  const int64_t groups = gemm.grouping.count;
  return {std::min(ceil_div(rows * gemm.whole.k / kRun, kThreads), ceil_div(4096, groups)), groups};
}

}  // namespace

GroupTable build_group_table(const Queue& queue, const MixedGemm& gemm) {
  const int64_t count = gemm.grouping.count, m = gemm.whole.m;
  const bool along_m = gemm.grouping.axis == GroupAxis::m;
  // While decoding, most experts have no rows, and there are fewer rows than groups.
  const int64_t band_count =
      along_m ? std::min(m, m / kBandRows + count) : count * ceil_div(m, kBandRows);
  if (!gemm.is_chained()) return {nullptr, nullptr, band_count};
  GroupPlace* const places = queue.allocate_array<GroupPlace>(count);
  auto* const bands = along_m ? queue.allocate_array<GroupTable::Band>(band_count) : nullptr;
  launch(queue, "group table", table_kernel, {1}, kWave, gemm, places, bands, band_count,
         queue.clamp_flag());
  return {places, bands, band_count};
}

void widen_x(const Queue& queue, const MixedGemm& gemm, const GroupTable& table, Matrix to,
             int64_t step) {
  const auto kernel = !gemm.inputs.x.scale.data     ? x_kernel<Dtype::bf16>
                      : gemm.x_dtype == Dtype::e2m1 ? x_kernel<Dtype::e2m1>
                                                    : x_kernel<Dtype::e4m3fn>;
  launch(queue, gemm.inputs.x_in_int8 ? "quantize" : "copy x", kernel, grid_for(gemm, gemm.whole.m),
         kThreads, gemm, table, to, step, is_aligned(gemm.whole.x));
}

void widen_w(const Queue& queue, const MixedGemm& gemm, const GroupTable& table, Span rows,
             Matrix to, int64_t step) {
  const auto kernel = gemm.w_dtype == Dtype::i4     ? w_kernel<Dtype::i4>
                      : gemm.w_dtype == Dtype::e2m1 ? w_kernel<Dtype::e2m1>
                                                    : w_kernel<Dtype::e4m3fn>;
  launch(queue, "copy w, widening a chunk", kernel, grid_for(gemm, rows.size), kThreads, gemm,
         table, rows, to, step, has_aligned_rows(gemm));
}

}  // namespace genai_ops::gpu
