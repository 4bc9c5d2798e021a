// The contracts of the mixed-input GEMM's micro-kernels.
//
// Their lanes run along N, so that a vector of sums meets a vector of scales. W comes in panels of
// 16 rows, in the layout 16x4 or 16x1. A "chunk" is 64 bytes of a panel, a "run" is 16 elements of
// K, and a "step" is runs that are summed before they are scaled. gemm/kernels.h says what a word
// is.
#pragma once

#include "core/codes.h"
#include "core/mixed.h"
#include "cpu_ops/gemm/kernels.h"

namespace genai_ops::cpu {

inline constexpr int64_t kPanelRows = kScalePanelRows, kRun = kMixedBlockUnit, kChunkBytes = 64;
inline constexpr int kMaxDirectRows = 4, kMaxStepRuns = 8;

constexpr const WeightLayout& panel_layout(Dtype element) {
  return is_fp8(element) ? k16x1 : k16x4;
}

// [panel][block of K][row]
struct PanelScales {
  const uint8_t* data;
  Dtype dtype;
  int64_t panel_bytes;
};

// `count` panels of W, from some step on.
struct Panels {
  const uint8_t* codes;
  int64_t panel_bytes, count;
  PanelScales scale, zero;
  int64_t steps, step_runs;
  int64_t block_steps, steps_left;  // In a block of K, and in the first one from here.
  bool has_fp8_table;
};

// What is known of one step of a row of X.
struct StepOfX {
  float scale;        // Of its integers. For floats, their sum.
  int32_t start;      // What takes the codes' offset out of a sum of integers.
  int32_t minus_sum;  // Of its integers, as an int16.
};

// Few rows of x: sums[i][j] = x[i] . w[j] over all of K, with w decoded in registers.
struct DirectArgs {
  const Word* x;
  int64_t x_stride;
  const StepOfX* x_steps;
  int64_t x_steps_stride;
  Panels w;
  float* sums;
  int64_t sums_stride;
};

// A strip of W in L1. Floats have their scales applied.
struct Staged {
  Word* words;        // [word][column]
  float* scales;      // [step][column], for integers.
  Word* zero_points;  // The same, or null.
  int64_t steps, step_runs;
};

// Many rows of x: sums[i][j] += x[i] . w[j], over one strip.
struct StripArgs {
  const Word* x;  // Rows are MixedBlocking::strip_words apart.
  const StepOfX* x_steps;
  int64_t x_steps_stride, rows;
  Staged w;
  float* sums;
  int64_t sums_stride;
  bool accumulate;
  Panels next;  // To fetch meanwhile: so many bytes of each of its panels, and their scales.
  int64_t next_code_bytes;
};

struct MixedBlocking {
  int direct_rows;   // Rows of x whose sums a direct kernel holds in registers.
  int direct_limit;  // The largest M for which direct kernels win.
  int strip_panels;
  int strip_words;    // A staged strip stays in L1.
  int tile_rows;      // Rows of x that a strip kernel takes at once.
  int block_rows;     // block_rows x strip_words of x stay in L2,
  int block_columns;  // and so do block_rows x block_columns sums.
  int row_unit = 1;   // A strip kernel may read and write rows up to a multiple of this.
};

struct MixedElementKernels {
  // Turns `blocks` of a row of x into words, in the order in which codes are decoded. A block is
  // int8_block_of(w) long, and has one step or several.
  void (*arrange_x)(const float* x, int64_t blocks, int64_t block_runs, Word*, StepOfX*);
  void (*direct[kMaxDirectRows])(const DirectArgs&);  // By rows of x, less one.
  void (*stage)(const Panels&, const Staged&);
  int most_runs;  // In a step.

  constexpr int64_t step_of(const Coding& w) const {
    return int8_block_of(w) < most_runs * kRun ? int8_block_of(w) : most_runs * kRun;
  }
};

struct MixedKernels {
  MixedBlocking blocking;
  int elements_per_word;
  MixedElementKernels int4, fp4, fp8;  // Integer engines have no FP8.
  void (*multiply_strip)(const StripArgs&);
  void (*begin_strips)(int64_t step_runs) = nullptr;  // Called around a thread's strips.
  void (*end_strips)() = nullptr;

  constexpr const MixedElementKernels& of(Dtype element) const {
    return element == Dtype::i4 ? int4 : element == Dtype::e2m1 ? fp4 : fp8;
  }
};

}  // namespace genai_ops::cpu
