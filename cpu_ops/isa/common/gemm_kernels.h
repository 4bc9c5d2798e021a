// The GEMM micro-kernels, written once over an engine. kernels.h has their contracts.
#pragma once

#include "cpu_ops/isa/common/convert.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {
namespace {

// The sizes of one step along K: kStep elements, which widen into a few pairs of vectors.
template <class Engine, Dtype kType>
struct StepSizes {
  static constexpr int64_t kBytes = kStep * size_of(kType);
  static constexpr int64_t kWords = kStep / Engine::kElementsPerWord;
  static constexpr int64_t kPairWords = 2 * Engine::Isa::kLanes;
  static constexpr int64_t kPairs = kWords / kPairWords;
  static constexpr int64_t kPairBytes = kBytes / kPairs;
};

template <class Engine, Dtype kType>
void widen(const Strip& strip, Word* out, int64_t out_stride) {
  using Sizes = StepSizes<Engine, kType>;
  const typename Engine::template Widener<kType> widener;
  const auto widen_step = [&](const uint8_t* from, Word* to) {
    GENAI_UNROLL
    for (int i = 0; i < Sizes::kPairs; ++i) {
      typename Engine::F32 pair[2];
      widener(from + i * Sizes::kPairBytes, pair);
      store(to + i * Sizes::kPairWords, pair[0]);
      store(to + i * Sizes::kPairWords + Engine::Isa::kLanes, pair[1]);
    }
  };
  const Strip in = strip;  // A copy, which the stores cannot alias.
  const int64_t steps = in.depth / kStep, rest = in.depth % kStep * size_of(kType);
  for (int64_t i = 0; i < in.count; ++i) {
    const uint8_t* from = in.rows.row(in.first + i);
    Word* to = out + i * out_stride;
    for (int64_t step = 0; step < steps; ++step) {
      widen_step(from, to);
      from += in.rows.step_bytes;
      to += Sizes::kWords;
    }
    if (rest) widen_step(Padded<Sizes::kBytes>(from, rest).bytes, to);
  }
}

template <class Isa>
void transpose(const void* in, int64_t in_stride, void* out, int64_t out_stride) {
  typename Isa::F32 rows[Isa::kLanes];
  GENAI_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) {
    rows[i] = load<typename Isa::F32>(static_cast<const Word*>(in) + i * in_stride);
  }
  transpose_square(rows);
  GENAI_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) store(static_cast<Word*>(out) + i * out_stride, rows[i]);
}

// The running sums of kRows rows of x against kColumns rows of w.
template <class Engine, Dtype kType, int kRows, int kColumns>
struct DotSums {
  using F32 = typename Engine::F32;
  using Sizes = StepSizes<Engine, kType>;
  using Widener = typename Engine::template Widener<kType>;

  F32 sums[kRows][kColumns];

  GENAI_INLINE void add_step(const Widener& widener, const Word* x, int64_t x_stride,
                             const uint8_t* const* w, int64_t offset) {
    for (int part = 0; part < Sizes::kPairs; ++part) {
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        F32 pair[2];
        widener(w[j] + offset + part * Sizes::kPairBytes, pair);
        GENAI_UNROLL
        for (int half = 0; half < 2; ++half) {
          GENAI_UNROLL
          for (int i = 0; i < kRows; ++i) {
            const Word* words = x + i * x_stride + (2 * part + half) * Engine::Isa::kLanes;
            sums[i][j] = Engine::multiply_add(load<F32>(words), pair[half], sums[i][j]);
          }
        }
      }
    }
  }
};

template <class Engine, Dtype kType, int kRows>
void dot(const DotArgs& args) {
  using F32 = typename Engine::F32;
  using Sizes = StepSizes<Engine, kType>;
  // Widening needs about eight registers of its own.
  constexpr int kColumns =
      kRows * kDotColumns + 8 <= Engine::Isa::kRegisters ? kDotColumns : kDotColumns / 2;
  const typename Engine::template Widener<kType> widener;
  const Strip w = args.w;
  const int64_t x_stride = args.x_stride;
  const int64_t steps = w.depth / kStep, rest = w.depth % kStep * size_of(kType);

  for (int64_t first = 0; first < w.count; first += kColumns) {
    const uint8_t* rows[kColumns];
    GENAI_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      rows[j] = w.rows.row(w.first + min(first + j, w.count - 1));
    }
    DotSums<Engine, kType, kRows, kColumns> dots{};
    const Word* x = args.x;
    int64_t offset = 0;
    for (int64_t step = 0; step < steps; ++step) {
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        GENAI_UNROLL
        for (int64_t line = 0; line < Sizes::kBytes; line += kCacheLine) {
          prefetch_l2(rows[j] + offset + line + w.rows.bundle_bytes);
          prefetch_l1(rows[j] + offset + line + 8 * kCacheLine);
        }
      }
      dots.add_step(widener, x, x_stride, rows, offset);
      x += Sizes::kWords;
      offset += w.rows.step_bytes;
    }
    if (rest) {
      alignas(kCacheLine) uint8_t ends[kColumns][Sizes::kBytes] = {};
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        std::memcpy(ends[j], rows[j] + offset, rest);
        rows[j] = ends[j];
      }
      dots.add_step(widener, x, x_stride, rows, 0);
    }
    GENAI_UNROLL
    for (int i = 0; i < kRows; ++i) {
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        args.sums[i * args.sums_stride + first + j] =
            reduce(dots.sums[i][j], [](F32 a, F32 b) { return a + b; });
      }
    }
  }
}

// Spreads a tile's prefetches over its loop: in one burst they would stall the multiplications.
template <Blocking kBlocking>
class TilePrefetcher {
 public:
  GENAI_INLINE explicit TilePrefetcher(const TileArgs& args) : w_(args.next_w) {}

  // Call once for every kTileUnroll words.
  GENAI_INLINE void turn() {
    constexpr int kRows = ceil_div(kBlocking.strip_rows * kTileUnroll, kBlocking.strip_words);
    constexpr int kSteps = kBlocking.strip_words * kBlocking.elements_per_word / kStep;
    for (int i = 0; i < kRows && row_ < w_.count; ++i, ++row_) {
      const uint8_t* const row = w_.rows.row(w_.first + row_);
      const int64_t step_bytes = w_.rows.step_bytes;
      GENAI_UNROLL
      for (int step = 0; step < kSteps; ++step) prefetch_l2(row + step * step_bytes);
      if (step_bytes != 2 * kCacheLine) continue;
      GENAI_UNROLL  // A step of bf16 spans two lines.
          for (int step = 0; step < kSteps; ++step)
              prefetch_l2(row + step * step_bytes + kCacheLine);
    }
  }

 private:
  const Strip& w_;
  int64_t row_ = 0;
};

// Lanes run along the rows of x and w is broadcast, so w is never transposed, however it is stored.
template <class Engine, Blocking kBlocking, int kPanels>
void tile(const TileArgs& args) {
  using F32 = typename Engine::F32;
  constexpr int kLanes = kBlocking.lanes, kColumns = kBlocking.strip_rows;
  const int64_t words = args.words, panel_words = words * kLanes;
  TilePrefetcher<kBlocking> prefetcher(args);
  F32 sums[kPanels][kColumns] = {};

  const Word* x = args.x;
  for (const Word *w = args.w, *end = w + words; w < end;) {
    prefetcher.turn();
    // Unrolled, this loop is slower on Skylake.
#pragma GCC unroll 1
    for (int k = 0; k < kTileUnroll; ++k, ++w, x += kLanes) {
      F32 panel[kPanels];
      GENAI_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        panel[p] = load<F32>(x + p * panel_words);
        prefetch_l1(x + p * panel_words + 8 * kCacheLine / sizeof(Word));
      }
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const F32 weight = splat<F32>(load<float>(w + j * kBlocking.strip_stride()));
        GENAI_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          sums[p][j] = Engine::multiply_add(panel[p], weight, sums[p][j]);
        }
      }
    }
  }
  const bool accumulate = args.accumulate;
  GENAI_UNROLL
  for (int p = 0; p < kPanels; ++p) {
    float* out = args.sums + p * args.sums_stride;
    GENAI_UNROLL
    for (int j = 0; j < kColumns; ++j, out += kLanes) {
      store(out, accumulate ? load<F32>(out) + sums[p][j] : sums[p][j]);
    }
  }
}

template <class Isa, Dtype kType>
void finish(const FinishArgs& arguments) {
  using F32 = typename Isa::F32;
  const FinishArgs args = arguments;  // A copy, which the stores cannot alias.
  const auto finish_vector = [&](int64_t at, uint8_t* to) {
    const F32 scaled = load<F32>(args.sums + at) * args.unit * args.x_scale;
    store_floats<Isa, kType>(to, scaled * load<F32>(args.w_scale + at) + load<F32>(args.bias + at));
  };
  int64_t at = 0;
  for (; at + Isa::kLanes <= args.count; at += Isa::kLanes) {
    finish_vector(at, args.y + at * size_of(kType));
  }
  if (at < args.count) {
    uint8_t end[sizeof(F32)];
    finish_vector(at, end);
    std::memcpy(args.y + at * size_of(kType), end, (args.count - at) * size_of(kType));
  }
}

template <class Isa, Dtype kType>
void to_float(const uint8_t* in, float* out, int64_t count) {
  map_runs<Isa::kLanes, size_of(kType), sizeof(float)>(
      in, reinterpret_cast<uint8_t*>(out), count,
      [](const uint8_t* from, uint8_t* to, int64_t) { store(to, load_floats<Isa, kType>(from)); });
}

}  // namespace
}  // namespace genai_ops::cpu
