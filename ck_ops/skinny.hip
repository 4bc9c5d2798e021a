// A block takes a few rows of W, and its waves share out K. Each lane loads 16 bytes straight into
// its matrix registers, so W is read once and never passes through LDS.
//
// The 16 rows of a matrix instruction are 4 rows of W in 4 segments of K, and its columns are the
// same of X. Only the sums whose two segments match are kept. That wastes matrix units which would
// be idle anyway, and lets even a narrow weight make more blocks than there are compute units.
#include "ck_ops/skinny.h"

#include "ck_ops/epilogue.h"

namespace genai_ops::ck_ops {
namespace {

using gpu::kOwnFp8;
using gpu::kWave;
using Words = Vector<uint32_t, 4>;

constexpr int kMostWaves = 8, kSegments = 4, kLaneBytes = 16;

// Steps that a wave loads before it uses the first, so that a block has 32 KiB or more in flight.
constexpr int steps_ahead(int columns) { return columns == 16 ? 2 : 4; }

// Which row and segment one of an instruction's 16 is. Neighbouring lanes read neighbouring bytes.
struct Place {
  GENAI_DEVICE Place(int index, bool preshuffled)
      : row(preshuffled ? index % 4 : index / 4), segment(preshuffled ? index / 4 : index % 4) {}

  int row, segment;
};

// Over 8 bytes of each lane's.
template <Dtype kType, class Sums>
GENAI_DEVICE Sums mfma(Vector<uint32_t, 2> w, Vector<uint32_t, 2> x, Sums sums) {
  using Operand = std::conditional_t<kType == Dtype::bf16, Vector<short, 4>, long>;
  const auto a = __builtin_bit_cast(Operand, w), b = __builtin_bit_cast(Operand, x);
  if constexpr (kType == Dtype::bf16) {
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, 0, 0, 0);
  } else if constexpr (kType == Dtype::i8) {
    return __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, sums, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, sums, 0, 0, 0);
  }
}

// Four FP8 codes as bf16, exactly.
GENAI_DEVICE Vector<uint32_t, 2> widened(uint32_t codes) {
  const auto pair = [](float low, float high) {
    return __builtin_amdgcn_perm(gpu::bits_of(high), gpu::bits_of(low), 0x07060302);
  };
  return {pair(__builtin_amdgcn_cvt_f32_fp8(codes, 0), __builtin_amdgcn_cvt_f32_fp8(codes, 1)),
          pair(__builtin_amdgcn_cvt_f32_fp8(codes, 2), __builtin_amdgcn_cvt_f32_fp8(codes, 3))};
}

// A wave's sums for `kColumns` rows of W.
template <Dtype kX, Dtype kW, bool kBlockScaled, int kColumns>
struct WaveSums {
  using Sum = std::conditional_t<kX == Dtype::i8, int32_t, float>;
  using Sums = Vector<Sum, 4>;
  static constexpr int kWLoads = kColumns / kSkinnyRows, kXLoads = size_of(kX) / size_of(kW);
  static constexpr int kAhead = steps_ahead(kColumns), kBlocks = kSkinnyBytes / kGroupwiseSide;

  struct Step {
    Words w[kWLoads], x[kXLoads];
    float x_scale[kBlocks], w_scale[kBlocks];
  };

  // Past any edge, a lane reads what lies at the edge, so that no load needs a branch.
  GENAI_DEVICE Step read(int first_byte) const {
    Step step;
    const int byte = std::min(first_byte + own_byte, bytes - kLaneBytes);
    const int64_t along = preshuffled ? int64_t{byte} * kShuffleSide : byte;
    const int64_t w_stride = preshuffled ? kPreshuffled.depth : tile.w.row_bytes;
#pragma unroll
    for (int i = 0; i < kWLoads; ++i) {
      const int row = std::min<int>(i * kSkinnyRows + place.row, tile.n - 1);
      step.w[i] = __builtin_nontemporal_load(
          (const __attribute__((address_space(1))) Words*)(tile.w.data + row * w_stride + along));
    }
    const int x_row = std::min<int>(place.row, tile.m - 1);
#pragma unroll
    for (int i = 0; i < kXLoads; ++i) {
      step.x[i] = load<Words>(tile.x.row(x_row) + int64_t{byte} * kXLoads + i * kLaneBytes);
    }
#pragma unroll
    for (int i = 0; kBlockScaled && i < kBlocks; ++i) {
      const int block = std::min<int>(first_byte + i * kGroupwiseSide, bytes - 1) / kGroupwiseSide;
      step.x_scale[i] = load<float>(tile.x_scale.at(x_row, block));
      step.w_scale[i] = load<float>(tile.w_scale.at(0, block));
    }
    return step;
  }

  GENAI_DEVICE static Sums multiply(Words w, const Words* x, Sums sums) {
    if constexpr (kX == kW) {
      return mfma<kX>(w.zw, x[0].zw, mfma<kX>(w.xy, x[0].xy, sums));
    } else {
      sums = mfma<kX>(widened(w.y), x[0].zw, mfma<kX>(widened(w.x), x[0].xy, sums));
      return mfma<kX>(widened(w.w), x[1].zw, mfma<kX>(widened(w.z), x[1].xy, sums));
    }
  }

  GENAI_DEVICE void add(Step step, int first_byte) {
    const bool is_inside = first_byte + own_byte < bytes;
#pragma unroll
    for (Words& x : step.x) x = is_inside ? x : Words{};
#pragma unroll
    for (int i = 0; i < kWLoads; ++i) {
      const Words w = is_inside ? step.w[i] : Words{};
      if constexpr (!kBlockScaled) {
        sums[i] = multiply(w, step.x, sums[i]);
      } else {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          const Words x = own_byte / kGroupwiseSide == block ? step.x[0] : Words{};
          const bool exists = first_byte + block * kGroupwiseSide < bytes;
          const float scale = exists ? step.x_scale[block] * step.w_scale[block] : 0;
          sums[i] = __builtin_elementwise_fma(multiply(w, &x, Sums{}), Sums(scale), sums[i]);
        }
      }
    }
  }

  const GemmGroup& tile;
  bool preshuffled;
  Place place;
  int own_byte, bytes;  // Within a step, and in a row of W.
  Sums sums[kWLoads] = {};
};

template <Dtype kX, Dtype kW, bool kBlockScaled, int kColumns>
GENAI_KERNEL(kMostWaves* kWave, 2)
void skinny_kernel(Work work) {
  using Wave = WaveSums<kX, kW, kBlockScaled, kColumns>;
  using Sum = typename Wave::Sum;
  Task task;
  if (!find_task<kX, kW, kBlockScaled>(work, task)) return;
  const GemmGroup& tile = task.tile;
  const int lane = threadIdx.x % kWave, wave = uniform(threadIdx.x / kWave);
  const int waves = blockDim.x / kWave;

  // Each of the first threads will write one result.
  const int row = threadIdx.x / kColumns, column = threadIdx.x % kColumns;
  const bool has_x_scale = !kBlockScaled && tile.x_scale.data;
  const Place place(lane % 16, work.preshuffled);
  Wave own{tile, work.preshuffled, place, (lane / 16 * kSegments + place.segment) * kLaneBytes,
           int(round_up(tile.k * size_of(kW), kLaneBytes))};
  const int stride = waves * kSkinnyBytes;
  for (int first = wave * kSkinnyBytes; first < own.bytes; first += Wave::kAhead * stride) {
    typename Wave::Step steps[Wave::kAhead];
#pragma unroll
    for (int i = 0; i < Wave::kAhead; ++i) steps[i] = own.read(first + i * stride);
    __builtin_amdgcn_sched_barrier(0);  // Keeps every load ahead of the first use.
#pragma unroll
    for (int i = 0; i < Wave::kAhead; ++i) own.add(steps[i], first + i * stride);
  }
  const float x_scale = has_x_scale ? scale_of_row(tile.x_scale, row, tile.m) : 1;
  Columns<1> columns;
  columns.read(task, column, kBlockScaled);

  __shared__ Sum partial_sums[kMostWaves * kSegments][kSkinnyRows][kColumns];
#pragma unroll
  for (int i = 0; i < 4 * Wave::kWLoads; ++i) {
    const Place of_w(lane / 16 * 4 + i % 4, work.preshuffled);
    if (of_w.segment != place.segment) continue;
    partial_sums[wave * kSegments + place.segment][place.row][i / 4 * kSkinnyRows + of_w.row] =
        own.sums[i / 4][i % 4];
  }
  __syncthreads();
  if (row >= kSkinnyRows) return;
  Sum total = 0;
  for (int i = 0; i < waves; ++i) {
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      total = wrapping_sum(total, partial_sums[i * kSegments + segment][row][column]);
    }
  }
  columns.template write<Sum>(task, row, x_scale, {total});
}

template <int kColumns>
auto kernel_for(const Work& work) {
  constexpr Dtype kBf16 = Dtype::bf16, kInt8 = Dtype::i8;
  if (work.block_scaled) return skinny_kernel<kOwnFp8, kOwnFp8, true, kColumns>;
  if (work.x_dtype == kOwnFp8) return skinny_kernel<kOwnFp8, kOwnFp8, false, kColumns>;
  if (work.x_dtype == kInt8) return skinny_kernel<kInt8, kInt8, false, kColumns>;
  return work.w_dtype == kBf16 ? skinny_kernel<kBf16, kBf16, false, kColumns>
                               : skinny_kernel<kBf16, kOwnFp8, false, kColumns>;
}

}  // namespace

void launch_skinny(const Work& work, void* stream) {
  const auto kernel = work.columns > 8   ? kernel_for<16>(work)
                      : work.columns > 4 ? kernel_for<8>(work)
                                         : kernel_for<4>(work);
  const int64_t steps = ceil_div(bytes_of(work.w_dtype, work.slice_k), kSkinnyBytes);
  const int waves = std::min<int64_t>(ceil_div(steps, steps_ahead(work.columns)), kMostWaves);
  launch_blocks(kernel, work, work.blocks(), waves * kWave, stream);
}

}  // namespace genai_ops::ck_ops
