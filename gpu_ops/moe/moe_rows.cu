// A thread takes eight neighbouring elements of a row at a time.
#include "gpu_ops/moe/rows.h"

#include "gpu_ops/moe/sort_pairs.h"
#include "gpu_ops/quantize/encoder.h"

namespace genai_ops::gpu {
namespace {

constexpr int kThreads = 256, kOwn = 8;
using Values = float[kOwn];

// Zeros follow the last of `left` elements.
GENAI_DEVICE void load_values(const uint8_t* row, Dtype dtype, int64_t first, int64_t left,
                              Values& values) {
  if (dtype == Dtype::f32) {
    const Chunk low = load_chunk(row + 4 * first, 4 * left);
    const Chunk high = load_chunk(row + 4 * first + kChunk, 4 * left - kChunk);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] = float_of(i < 4 ? low.words[i] : high.words[i - 4]);
    return;
  }
  const Chunk chunk = load_chunk(row + 2 * first, 2 * left);
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    values[i] = value_of(dtype, chunk.words[i / 2] >> i % 2 * 16 & 0xFFFF);
}

GENAI_DEVICE float rounded(Dtype dtype, float value) {
  return value_of(dtype, rounded_bits(dtype, value));
}

// One pair's row, before any quantizing.
template <bool kActivates>
struct SourceRow {
  GENAI_DEVICE void read(const uint8_t* order, int first, Values& values) const {
    load(row, order, first, values);
    if constexpr (kActivates) {
      using Math = Activated<float, uint32_t>;
      Values up = {};
      if (work.is_gated) load(row + 2 * int64_t{work.k}, order, first, up);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        values[i] =
            rounded(Dtype::bf16, work.is_gated ? Math::gated(work.activation, values[i], up[i])
                                               : Math::gate(work.activation, values[i]));
      }
    } else if (work.routing.weights_first) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        values[i] = first + i < work.k ? rounded(work.dtype, values[i] * weight) : 0;
    }
  }

  GENAI_DEVICE void load(const uint8_t* from, const uint8_t* order, int first,
                         Values& values) const {
    const Dtype dtype = kActivates ? Dtype::bf16 : work.dtype;
    if (!order || first >= work.k) return load_values(from, dtype, first, work.k - first, values);
    const Counts columns{order, Dtype::i32};  // K is then a multiple of 16.
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      values[i] = read_float(from, dtype, columns.clamped(first + i, 0, work.k - 1));
  }

  const PrepareWork& work;
  const uint8_t* row;
  float weight;
};

GENAI_DEVICE uint32_t largest_in_block(uint32_t value) {
  __shared__ uint32_t of_waves[kThreads / kWave];
  value = largest_in_lanes(value, kWave);
  if (threadIdx.x % kWave == 0) of_waves[threadIdx.x / kWave] = value;
  __syncthreads();
#pragma unroll
  for (const uint32_t each : of_waves) value = max(value, each);
  __syncthreads();
  return value;
}

GENAI_DEVICE void store_bf16(uint8_t* row, int first, const Values& values) {
  Elements<kOwn, Dtype::bf16> bits{};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) bits.set(i, bf16_bits(values[i]));
  bits.store(row + 2 * int64_t{first});
}

// The whole wave must call it.
GENAI_DEVICE void round_to_int8(Values& values, int block) {
#pragma unroll
  for (float& value : values) value = rounded(Dtype::bf16, value);
  constexpr ScaleRule kRule = kMultiplyingRule;
  const uint32_t amax = largest_in_lanes(raise_amax(0, values), block / kOwn);
  const float factor = kRule.factor(float_of(amax), float_of(kInfinityBits), largest_of(Dtype::i8));
#pragma unroll
  for (float& value : values) value = rintf(value * factor) * kRule.scale(factor);
}

struct Output : PreparedRows {
  Encoder encoder;
};

template <class Source>
GENAI_DEVICE void prepare(const Source& source, const Output& to, int64_t expert, Span span,
                          int64_t row) {
  const ExpertPrologue& prologue = to.prologue;
  const Encoder& encoder = to.encoder;
  const int k = source.work.k, padded = round_up(k, kMoeRowUnit);
  const uint8_t* const order = prologue.orders ? prologue.orders + 4 * expert * k : nullptr;
  Values values;
  uint32_t amax = 0;
  float factor = 1;
  if (prologue.fixed_scales) {
    factor = read<float>(prologue.fixed_scales, expert) * (to.stored == Dtype::e4m3fnuz ? 2 : 1);
  } else if (prologue.quantizes() && !to.depth) {
    for (int first = threadIdx.x * kOwn; first < k; first += kThreads * kOwn) {
      source.read(order, first, values), amax = raise_amax(amax, values);
    }
    factor = encoder.factor(amax = largest_in_block(amax));
  }
  const int along = to.depth && k ? ceil_div(k, kGroupwiseSide) : 1;
  uint8_t* const scales = to.scales + kScaleBytes * (span.start * along + row - span.start);
  if (prologue.quantizes() && (!to.depth || !k) && threadIdx.x == 0) {
    write(scales, 0, encoder.rule.scale(factor));
  }
  const int lane_first = threadIdx.x % kWave * kOwn;
  for (int first = threadIdx.x * kOwn; first - lane_first < k; first += kThreads * kOwn) {
    source.read(order, first, values);
    if (to.int8_block) round_to_int8(values, to.int8_block);
    if (prologue.fixed_scales || to.depth) amax = raise_amax(0, values);
    if (to.depth && !prologue.fixed_scales) {
      factor = encoder.factor(amax = largest_in_lanes(amax, kGroupwiseSide / kOwn));
    }
    if (first >= padded) continue;
    if (to.depth && first % kGroupwiseSide == 0) {
      write(scales, first / kGroupwiseSide * span.size, encoder.rule.scale(factor));
    }
    if (prologue.quantizes()) {
      const Packed<kOwn, 1> codes = encoder.codes(values, amax, factor, 1 / factor, {});
      if (to.stored != Dtype::bf16) {
        codes.store(to.rows.row(row) + first);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const uint32_t code = first + i < k ? codes.get(i) : 0;
        values[i] = encoder.is_integer ? int8_t(code) : fp8_value(fp8_format(Dtype::e4m3fn), code);
      }
    }
    store_bf16(to.rows.row(row), first, values);
  }
}

struct Outputs {
  Output each[2];
};

// A block takes a pair, and one of its outputs.
template <bool kActivates>
GENAI_KERNEL(kThreads, 1)
void prepare_kernel(const GENAI_INDEXED PrepareWork work, const GENAI_INDEXED Outputs outputs) {
  for (int64_t pair = blockIdx.x; pair < work.pairs; pair += gridDim.x) {
    const int32_t row = work.places.rows[pair];
    if (row < 0) continue;
    const Routing& routing = work.routing;
    const int32_t expert = work.places.experts[pair];
    const SourceRow<kActivates> source{
        work, work.source.row(kActivates ? row : int32_t(pair) / work.top_k),
        routing.weights_first ? read_float(routing.weights, routing.weight_dtype, pair) : 1};
    prepare(source, outputs.each[blockIdx.y], expert, work.places.spans[expert], row);
  }
}

// A token's results are added in the order of its choices, so the sums repeat.
GENAI_KERNEL(kThreads, 1) void sum_kernel(SumWork work) {
  const Routing& routing = work.routing;
  const int64_t first = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * kOwn;
  const int64_t stride = int64_t{gridDim.y} * blockDim.x * kOwn;
  for (int64_t token = blockIdx.x; token < work.tokens; token += gridDim.x) {
    for (int64_t column = first; column < work.width; column += stride) {
      Values sums = {};
      for (int64_t pair = token * work.top_k; pair < (token + 1) * work.top_k; ++pair) {
        const int32_t row = work.rows[pair];
        if (row < 0) continue;
        const bool is_weighted = routing.weights && !routing.weights_first;
        const float weight =
            is_weighted ? read_float(routing.weights, routing.weight_dtype, pair) : 1;
        const auto bits = Elements<kOwn, Dtype::bf16>::load(work.results.row(row) + 2 * column);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) sums[i] += float_of(bits.get(i) << 16) * weight;
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (column + i >= work.width) break;
        write_bits(work.y.row(token), work.y_dtype, column + i,
                   rounded_bits(work.y_dtype, sums[i]));
      }
    }
  }
}

Output with_its_encoder(const PreparedRows& rows) {
  const ExpertPrologue& prologue = rows.prologue;
  const bool is_integer = prologue.dtype == Dtype::i8, is_halved = rows.stored == Dtype::e4m3fnuz;
  QuantizeProblem problem{};
  problem.q_dtype = is_integer ? Dtype::i8 : is_halved ? rows.stored : Dtype::e4m3fn;
  problem.largest = is_halved ? largest_of(Dtype::e4m3fn) / 2 : largest_of(problem.q_dtype);
  problem.rule = prologue.fixed_scales ? kDividingRule : prologue.rule;
  problem.amax_cap = prologue.cap;
  return {rows, Encoder(problem)};
}

}  // namespace

void prepare_rows(const Queue& queue, const PrepareWork& work) {
  const Outputs outputs{{with_its_encoder(work.outputs[0]), with_its_encoder(work.outputs[1])}};
  launch(queue, work.activates ? "activate" : "gather",
         work.activates ? prepare_kernel<true> : prepare_kernel<false>,
         {work.pairs, work.output_count}, kThreads, work, outputs);
}

void sum_results(const Queue& queue, const SumWork& work) {
  const int threads = std::min<int64_t>(round_up(ceil_div(work.width, kOwn), kWave), kThreads);
  launch(queue, "weighted sum", sum_kernel, {work.tokens, ceil_div(work.width, threads * kOwn)},
         threads, work);
}

}  // namespace genai_ops::gpu
