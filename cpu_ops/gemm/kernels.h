// The contracts of the GEMM micro-kernels.
//
// Operands are widened into 32-bit "words". A word holds one fp32, two bf16, two int16 or four
// int8, as the CPU multiplies them, so the loop nest is the same for all. Sums of integers are
// int32, though they are stored in arrays of float.
#pragma once

#include <cstdint>

#include "core/problems.h"
#include "cpu_ops/by_dtype.h"

namespace genai_ops::cpu {

using Word = uint32_t;

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kPackRows = k4x64.rows;
inline constexpr int64_t kStep = k4x64.depth;  // Widened rows are padded with zeros to a multiple.
static_assert(kBlockDepthUnit % kStep == 0);
inline constexpr int kDotColumns = kPackRows;
inline constexpr int kMaxDotRows = 6;
inline constexpr int kMaxTilePanels = 2;
inline constexpr int64_t kTileUnroll = 16;
inline constexpr int64_t kPanelColumns = k32x2.rows;
inline constexpr int64_t kPanelLead = 8192;  // How far ahead a lone tile fetches its panel.

// A plain or packed operand, seen as bundles of kPackRows rows that advance kStep elements a step.
struct Rows {
  const uint8_t* data;
  int64_t bundle_bytes, row_bytes, step_bytes;

  [[gnu::always_inline]] const uint8_t* row(uint64_t index) const {
    return data + int64_t(index / kPackRows) * bundle_bytes +
           int64_t(index % kPackRows) * row_bytes;
  }
};

// Rows [first, first + count) of an operand, `depth` elements of each.
struct Strip {
  Rows rows;
  int64_t first, count, depth;
};

// Scales that vary along K. The part of a sum that lies in block b of K is multiplied by
// x[b * x_stride + i] and by the fp32 at w[j] + b * w_bytes.
struct DepthScales {
  const float* x;  // Null if there are none.
  int64_t x_stride;
  const uint8_t* const* w;
  int64_t w_bytes;
};

// How many bytes ahead a dot kernel fetches packed weights into each cache. 0 is not at all.
struct Leads {
  int l2 = 4096, l1 = 512;
};
// On Zen, a second fetch of each line costs more than it saves.
inline constexpr Leads kZenLeads{0, 8192};

// Few rows of x: sums[i][j] = x[i] . w[j], with w widened in registers.
struct DotArgs {
  const Word* x;  // A cache line that is the kernel's own follows each row.
  int64_t x_stride;
  Strip w;
  float* sums;
  int64_t sums_stride;
  DepthScales scales;
  int64_t block_steps;  // In a block of K.
  Leads leads;
};

// Up to kMaxTilePanels panels of x: sums[panel][j][lane] = x[panel][.][lane] . w[j], for one strip
// of w at its whole depth. w is widened a step at a time, so that it is read at memory's own pace.
struct StreamArgs {
  const Word* x;
  int64_t x_stride;  // From one panel to the next.
  Strip w;
  float* sums;
  int64_t sums_stride;  // From one panel to the next.
  DepthScales scales;
  int64_t block_words;  // In a block of K.
};

// Many rows of x: sums[panel][j][lane] += x[panel][.][lane] . w[j], over `words` words.
struct TileArgs {
  const Word* x;
  int64_t x_stride;  // From one panel to the next.
  const Word* w;     // Blocking::strip_rows rows, Blocking::strip_stride() apart.
  int64_t words;
  float* sums;
  int64_t sums_stride;  // From one panel to the next.
  bool accumulate;
  DepthScales scales;
  int64_t block;  // Of K. It holds the first word.
  // Fetched between the multiplications, so that memory and arithmetic overlap. The kernel removes
  // the rows that it has fetched.
  Strip next_w;
  // These are for GemmKernels::tiles_are_matrix_units.
  int64_t block_words, block_words_left;  // The words may span blocks of K.
  const Word* next_x;  // The kernel fetches `x_lines` lines here for every kTileUnroll words.
  int64_t x_lines;
};

// Any rows of x: sums[i][j] += x[i] . w[j], for one panel of w over `words` words. Lanes run along
// N and x is broadcast, so M is never rounded up, and nothing is transposed afterwards.
struct PanelArgs {
  const Word* x;    // [tile][word][row of the tile]; or for matrix units, [row][word].
  int64_t x_words;  // The space for a row.
  int64_t rows, tile_rows;
  const uint8_t* w;  // [word][column]
  int64_t words;
  Word* staged;  // Room for them once they are widened, unless there is only one tile.
  float* sums;
  int64_t sums_stride;
  bool accumulate;
  DepthScales scales;
  int64_t block, block_words, block_words_left;  // The first is the block of K that it starts in.
  const uint8_t* next_w;                         // To fetch meanwhile.
  int64_t next_bytes;
};

// For one type of weight, in the layout k32x2 or k32x4.
struct PanelKernels {
  Dtype element;
  int tile_rows;
  void (*multiply)(const PanelArgs&);
  // Past dot_limit, if there are matrix units. They take bands of `lanes` rows, and weights with
  // no offset.
  void (*multiply_in_bands)(const PanelArgs&) = nullptr;
};

// y = sums * unit * x_scale * w_scale + bias, for one row.
struct EpilogueArgs {
  const float* sums;  // This and the next two are readable up to a whole vector.
  const float* w_scale;
  const float* bias;
  float unit, x_scale;
  uint32_t excess;  // To take from sums of integers.
  uint8_t* y;
  int64_t count;
};

struct Blocking {
  int lanes;              // Words in a vector, and so rows of x in a panel.
  int elements_per_word;  // 1, 2 or 4.
  int dot_rows;           // Rows of x whose sums a dot kernel holds in registers.
  int dot_limit;          // The largest M for which dot kernels beat tile kernels.
  int strip_rows;         // Rows of w in a tile.
  int strip_words;        // A widened strip of w stays in L1, or a panel of it in L2.
  int block_rows;         // block_rows x strip_words of x stay in L2,
  int block_columns;      // and so do block_rows x block_columns sums.
  Leads leads = {};
  int stream_limit = 0;  // The largest M for which stream kernels beat tile kernels.
  int stream_side = 0;   // From this N and K on, they beat dot kernels on rowwise FP8. 0 is never.

  // One line more than a row needs, so that the rows fall in different cache sets.
  [[gnu::always_inline]] constexpr int64_t strip_stride() const {
    return strip_words + kCacheLine / int64_t{sizeof(Word)};
  }
};

struct GemmKernels {
  Blocking blocking;

  // Widened values are the true ones divided by `unit`, a power of two.
  ByDtype<float> unit;
  int w_offset;  // Added to each widened weight, where the CPU multiplies unsigned by signed bytes.
  ByDtype<void (*)(const Strip&, Word* out, int64_t out_stride)> widen_x, widen_w;
  // By w's type. Null, or what its dot kernels need done to each widened row of x.
  ByDtype<void (*)(Word* row, int64_t words)> arrange_x;
  // Transposes a square of lanes x lanes words.
  void (*transpose)(const void* in, int64_t in_stride, void* out, int64_t out_stride);
  ByDtype<void (*)(const DotArgs&)> dot[kMaxDotRows];           // By rows of x, less one.
  void (*tile[kMaxTilePanels])(TileArgs&);                      // By panels of x, less one.
  ByDtype<void (*)(const StreamArgs&)> stream[kMaxTilePanels];  // Null if stream_limit is 0.
  PanelKernels panel;
  const GemmKernels* in_panels;  // Null, or the table that has `panel`, and block sizes to suit.
  // Such tiles outrun the fetching of x, and the scaling of a block's sums, so they overlap both
  // with their multiplications. Any other tile gets words of only one block of K.
  bool tiles_are_matrix_units;
  void (*begin_tiles)();  // Null, or called around a thread's tiles.
  void (*end_tiles)();
  ByDtype<void (*)(const EpilogueArgs&)> epilogue;
  ByDtype<void (*)(const uint8_t* in, float* out, int64_t count)> to_float;

  constexpr const WeightLayout& layout_for(Dtype element) const {
    if (!in_panels || element != in_panels->panel.element) return k4x64;
    return blocking.elements_per_word == 2 ? k32x2 : k32x4;
  }
};

}  // namespace genai_ops::cpu
