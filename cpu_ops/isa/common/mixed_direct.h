// The mixed-input micro-kernel for a few rows of x. mixed/kernels.h has its contract.
#pragma once

#include <type_traits>

#include "cpu_ops/isa/common/mixed_engines.h"

namespace genai_ops::cpu {
namespace {

template <class Engine>
GENAI_INLINE typename Engine::Words broadcast(const Word* word) {
  using Lane = std::conditional_t<Engine::kInteger, uint32_t, float>;
  return splat<typename Engine::Words>(load<Lane>(word));
}

// Walks along K through kPanels of W. Past the last panel, it reads that one again.
template <class Isa, int kPanels>
struct PanelReader {
  using F32 = typename Isa::F32;
  static constexpr int kVectors = kPanels * kPanelVectors<Isa>;

  GENAI_INLINE PanelReader(const Panels& all, int64_t first) : w(all), steps_left(all.steps_left) {
    GENAI_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t panel = min(first + v / kPanelVectors<Isa>, w.count - 1);
      const int64_t lane = v % kPanelVectors<Isa> * Isa::kLanes;
      codes[v / kPanelVectors<Isa>] = w.codes + panel * w.panel_bytes;
      scale_rows[v] = w.scale.data + panel * w.scale.panel_bytes + lane * size_of(w.scale.dtype);
      zero_rows[v] = w.zero.data + panel * w.zero.panel_bytes + lane * size_of(w.zero.dtype);
    }
  }

  GENAI_INLINE void read_scales(F32 (&scales)[kVectors]) const {
    load_scales<Isa>(w.scale.dtype, scale_rows, scale_index, scales);
  }

  // What is added to code * scale.
  GENAI_INLINE void read_zeros(const F32 (&scales)[kVectors], F32 (&zeros)[kVectors]) const {
    load_scales<Isa>(w.zero.dtype, zero_rows, scale_index, zeros);
    if (w.zero.dtype != Dtype::i8) return;
    GENAI_UNROLL
    for (int v = 0; v < kVectors; ++v) zeros[v] *= -scales[v];
  }

  // In the low half of each lane.
  GENAI_INLINE typename Isa::U32 zero_points(int v) const {
    return (Isa::load_u8(zero_rows[v] + scale_index) ^ 0x80) - 0x80;
  }

  GENAI_INLINE void next_step() {
    if (--steps_left == 0) steps_left = w.block_steps, scale_index += kPanelRows;
  }

  const Panels w;
  const uint8_t *codes[kPanels], *scale_rows[kVectors], *zero_rows[kVectors];
  int64_t steps_left, scale_index = 0;
};

// Keeps memory busy where kPanels end, by going on into the next ones and their scales.
template <int kPanels>
class PanelFetcher {
 public:
  GENAI_INLINE PanelFetcher(const Panels& w, int64_t first)
      : panel_bytes_(w.panel_bytes),
        scales_(w.scale.data + (first + kPanels) * w.scale.panel_bytes),
        scale_step_(kPanels * w.scale.panel_bytes / w.steps) {}

  // Gives how far ahead to fetch codes, in the step that starts `offset` bytes into each panel.
  GENAI_INLINE int64_t begin_step(int64_t offset) {
    prefetch_l2(scales_);
    if (kPanels > 2) prefetch_l2(scales_ + kCacheLine);
    scales_ += scale_step_;
    return offset + kLead < panel_bytes_ ? kLead : kLead + (kPanels - 1) * panel_bytes_;
  }

 private:
  static constexpr int64_t kLead = 8192 / kPanels;
  const int64_t panel_bytes_;
  const uint8_t* scales_;
  const int64_t scale_step_;
};

template <class Engine, Dtype kElement, int kRows, int kPanels>
GENAI_INLINE void direct_panels(const DirectArgs& args, int64_t first) {
  using Isa = typename Engine::Isa;
  using F32 = typename Isa::F32;
  using Words = typename Engine::Words;
  constexpr int kVectors = kPanels * kPanelVectors<Isa>, kChunks = chunks_of(kElement);
  constexpr int kChunkWords = kRun / kChunks / Engine::kElementsPerWord;
  // A float sum takes several clocks, so few rows keep two of each.
  constexpr int kChains = !Engine::kInteger && kRows * kVectors <= Isa::kRegisters / 8 ? 2 : 1;
  // A float engine's unit goes where it cannot overflow: a small one on x, and a large one on sums.
  constexpr float kUnit = Engine::template kUnit<kElement>, kUnitOfSums = kUnit < 1 ? 1 : kUnit;
  PanelReader<Isa, kPanels> reader(args.w, first);
  const int64_t x_stride = args.x_stride, runs = reader.w.step_runs;
  const Word* x = args.x;
  F32 totals[kRows][kVectors] = {};
  PanelFetcher<kPanels> fetcher(reader.w, first);
  for (int64_t step = 0, offset = 0; step < reader.w.steps; ++step, reader.next_step()) {
    const StepOfX* const of_x = args.x_steps + step;
    const int64_t lead = fetcher.begin_step(offset);
    Words sums[kChains][kRows][kVectors] = {};
    GENAI_UNROLL
    for (int i = 0; Engine::kInteger && i < kRows * kVectors; ++i) {
      const int32_t& start = of_x[i / kVectors * args.x_steps_stride].start;
      sums[0][i / kVectors][i % kVectors] =
          broadcast<Engine>(reinterpret_cast<const Word*>(&start));
    }
    int64_t run = 0;
    do {
      GENAI_UNROLL
      for (int c = 0; c < kChunks; ++c, offset += kChunkBytes, x += kChunkWords) {
        GENAI_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          prefetch_l1(reader.codes[p] + offset + lead);
          Engine::template decode<kElement>(
              reader.codes[p] + offset, [&](int v, int j, Words w) __attribute__((always_inline)) {
                GENAI_UNROLL
                for (int i = 0; i < kRows; ++i) {
                  Words& sum = sums[j % kChains][i][p * kPanelVectors<Isa> + v];
                  Words of_row = broadcast<Engine>(x + i * x_stride + j);
                  if constexpr (!Engine::kInteger && kUnit < 1) of_row *= kUnit;
                  sum = Engine::multiply_add(of_row, w, sum);
                }
              });
        }
      }
    } while (++run < runs);

    const auto for_each = [](auto body) __attribute__((always_inline)) {
      GENAI_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) body(i / kVectors, i % kVectors);
    };
    F32 scales[kVectors];
    reader.read_scales(scales);
    if constexpr (Engine::kInteger) {
      for_each([&](int i, int v) __attribute__((always_inline)) {
        sums[0][i][v] = Engine::finish(sums[0][i][v]);
      });
      if (kElement == Dtype::i4 && reader.w.zero.data) {
        for_each([&](int i, int v) __attribute__((always_inline)) {
          const auto minus_sum = splat<Words>(uint32_t(of_x[i * args.x_steps_stride].minus_sum));
          sums[0][i][v] += Isa::multiply_shorts(reader.zero_points(v), minus_sum);
        });
      }
      for_each([&](int i, int v) __attribute__((always_inline)) {
        const F32 sum = to_floats<Isa>(sums[0][i][v]) * of_x[i * args.x_steps_stride].scale;
        totals[i][v] = Isa::fma(sum, scales[v], totals[i][v]);
      });
    } else {
      for_each([&](int i, int v) __attribute__((always_inline)) {
        const F32 sum = kChains == 2 ? sums[0][i][v] + sums[kChains - 1][i][v] : sums[0][i][v];
        totals[i][v] = Isa::fma(sum * kUnitOfSums, scales[v], totals[i][v]);
      });
      if (kElement == Dtype::i4 && reader.w.zero.data) {
        F32 zeros[kVectors];
        reader.read_zeros(scales, zeros);
        for_each([&](int i, int v) __attribute__((always_inline)) {
          const F32 x_sum = splat<F32>(of_x[i * args.x_steps_stride].scale);
          totals[i][v] = Isa::fma(x_sum, zeros[v], totals[i][v]);
        });
      }
    }
  }
  GENAI_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(args.sums + i / kVectors * args.sums_stride + first * kPanelRows +
              i % kVectors * Isa::kLanes,
          totals[i / kVectors][i % kVectors]);
  }
}

// It writes sums up to a multiple of four panels.
template <class Engine, Dtype kElement, int kRows>
void direct(const DirectArgs& args) {
  using Isa = typename Engine::Isa;
  constexpr int kVectors = Isa::kRegisters == 32 ? (kRows <= 2 ? 4 : 2) : (kRows == 1 ? 4 : 2);
  // One panel is one stream of memory. Steps of integers overlap, so they need no other to do so.
  constexpr bool kIsOneStream = Engine::kInteger && Isa::kRegisters == 32 && kRows == 1;
  constexpr int kPanels =
      !kIsOneStream && kVectors > kPanelVectors<Isa> ? kVectors / kPanelVectors<Isa> : 1;
  for (int64_t first = 0; first < args.w.count; first += kPanels) {
    direct_panels<Engine, kElement, kRows, kPanels>(args, first);
  }
}

}  // namespace
}  // namespace genai_ops::cpu
