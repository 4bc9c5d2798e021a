// Quantizes to MXFP4, MXFP8 and NVFP4. Each thread takes one block of a row.
#include "core/microscale.h"

#include "gpu_ops/elements.h"
#include "gpu_ops/mixed/kernels.h"
#include "gpu_ops/mixed/places.h"
#include "gpu_ops/ops.h"

namespace genai_ops::gpu {
namespace {

constexpr int kThreads = 256, kRun = kMixedBlockUnit;

GENAI_KERNEL(kWave, 1)
void places_kernel(MicroscaleProblem p, GroupPlace* places, int32_t* clamp_flag) {
  int64_t padded = 0;
  for_spans(p.group_sizes, false, p.group_count, p.rows, clamp_flag, [&](int64_t index, Span span) {
    const int64_t padded_start = sum_before(round_up(span.size, kSwizzleRows), padded);
    if (index < p.group_count) places[index] = {index, span, padded_start};
  });
}

// The last group that starts at or before the row.
GENAI_DEVICE GroupPlace group_of(const GroupPlace* places, int64_t count, int64_t row) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (places[middle].span.start <= row ? low : high) = middle;
  }
  return places[low];
}

template <int kSize>
GENAI_DEVICE void load_run(const uint8_t* from, Dtype dtype, bool is_aligned, float* values) {
  Packed<kRun, kSize> run{};
  if (is_aligned) run = run.load(from);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = is_aligned ? value_of(dtype, run.get(i)) : read_float(from, dtype, i);
  }
}

template <Dtype kElement, int kInputSize>
GENAI_KERNEL(kThreads, 1)
void microscale_kernel(MicroscaleProblem p, const GroupPlace* places, bool is_aligned) {
  using Codes = Packed<kRun * bit_width(kElement) / 8, 1>;
  const uint64_t blocks = p.k / p.block;
  for (uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.rows * blocks;
       i += gridDim.x * kThreads) {
    const int64_t row = i / blocks, block = i - row * blocks;
    const GroupPlace group =
        places ? group_of(places, p.group_count, row) : GroupPlace{0, {0, p.rows}, 0};
    const auto store = [&](int64_t first, const uint32_t* codes) {
      Codes packed{};
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        packed.words[j * bit_width(kElement) / 32] |= codes[j] << j * bit_width(kElement) % 32;
      }
      packed.store(p.q.row(row) + bytes_of(kElement, first));
    };
    if (row >= group.span.start + group.span.size) {
      const uint32_t zeros[kRun] = {};
      for (int64_t first = 0; first < p.block; first += kRun) store(block * p.block + first, zeros);
      continue;
    }
    const auto load = [&](int64_t first, float* values) {
      load_run<kInputSize>(p.x.row(row) + first * kInputSize, p.x_dtype, is_aligned, values);
    };
    quantize_block<kElement>(p, microscale_row(p, row, group), block, load, store);
  }
}

template <Dtype kElement>
auto kernel_for(Dtype input) {
  return input == Dtype::f32 ? microscale_kernel<kElement, 4> : microscale_kernel<kElement, 2>;
}

}  // namespace

void microscale(const Queue& queue, const MicroscaleProblem& p) {
  if (p.scale.bytes) queue.clear(const_cast<uint8_t*>(p.scale.data), p.scale.bytes);
  GroupPlace* const places =
      p.group_count ? queue.allocate_array<GroupPlace>(p.group_count) : nullptr;
  if (places)
    launch(queue, "group table", places_kernel, {1}, kWave, p, places, queue.clamp_flag());
  launch(queue, "quantize",
         p.element == Dtype::e2m1 ? kernel_for<Dtype::e2m1>(p.x_dtype)
                                  : kernel_for<Dtype::e4m3fn>(p.x_dtype),
         {ceil_div(p.rows * (p.k / p.block), kThreads)}, kThreads, p, places, is_aligned(p.x));
}

}  // namespace genai_ops::gpu
