// AMX: Sapphire Rapids and later. Only the kernels for many rows differ from the BF16 and VNNI
// paths.
#include "cpu_ops/kernels.h"
#include "cpu_ops/isa/amx/panel_kernel.h"
#include "cpu_ops/isa/amx/stream_kernel.h"
#include "cpu_ops/isa/avx512bf16/engine.h"
#include "cpu_ops/isa/avx512vnni/engine.h"
#include "cpu_ops/isa/common/gemm_table.h"
#include "cpu_ops/isa/common/panel_kernel.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 48 KiB L1 and a 2 MiB L2.
constexpr Blocking kBlocking{.lanes = 16,
                             .elements_per_word = 2,
                             .dot_rows = 4,
                             .dot_limit = 1,
                             .strip_rows = 32,
                             .strip_words = 256,
                             .block_rows = 512,
                             .block_columns = 384,
                             .stream_limit = 64,
                             .stream_side = 4096};

static_assert(kSide == kTileUnroll && kBlocking.strip_rows == kStripRows);

// Calls `meanwhile` after each multiplication.
template <class Engine, Blocking kSizes, int kPanels, class Meanwhile>
GENAI_INLINE void multiply(TileArgs& args, Meanwhile meanwhile) {
  const Word *const x = args.x, *const w = args.w;
  for (int64_t k = 0, words = args.words, x_stride = args.x_stride; k < words; k += kSide) {
    Tiles<Engine, kPanels>::multiply(x + k * kSide, x_stride, w + k, kSizes.strip_stride());
    fetch_some<kSizes>(args.next_w);
    for (int64_t i = 0; i < args.x_lines; ++i, args.next_x += kSide) prefetch_l2(args.next_x);
    meanwhile();
  }
}

template <class Engine, Blocking kSizes, int kPanels>
void amx_tile(TileArgs& args) {
  using Sums = Tiles<Engine, kPanels>;
  memory_barrier();
  if (Engine::kInteger || !args.scales.x) {
    args.accumulate ? Sums::load_sums(args.sums, args.sums_stride) : Sums::zero_sums();
    multiply<Engine, kSizes, kPanels>(args, [] {});
    return Sums::store_sums(args.sums, args.sums_stride);
  }
  Avx512::F32 of_block[kPanels][kStripRows];
  BlockScaler<Engine, kPanels> scaler(args, of_block);
  Sums::zero_sums();
  multiply<Engine, kSizes, kPanels>(args,
                                    [&]() __attribute__((always_inline)) { scaler.advance(); });
  scaler.finish();
}

template <class Engine>
constexpr GemmKernels amx_kernels() {
  constexpr Blocking kSizes = with_elements_per_word(kBlocking, Engine::kElementsPerWord);
  GemmKernels kernels = gemm_kernels_without_tiles<Engine, kSizes>();
  kernels.tile[0] = amx_tile<Engine, kSizes, 1>;
  kernels.tile[1] = amx_tile<Engine, kSizes, 2>;
  const auto add_streams = [&]<Dtype kType>() {
    kernels.stream[0][kType] = stream<Engine, kType, 1>;
    kernels.stream[1][kType] = stream<Engine, kType, 2>;
  };
  if constexpr (Engine::kInteger) {
    // Bytes cost little to widen, so dot and tile kernels keep up for longer.
    kernels.blocking.dot_limit = 4, kernels.blocking.stream_limit = 32;
    add_streams.template operator()<Dtype::i8>();
  } else {
    for_each_fp8(add_streams);
    add_streams.template operator()<Dtype::bf16>();
  }
  kernels.tiles_are_matrix_units = true;
  kernels.begin_tiles = begin_tiles;
  kernels.end_tiles = end_tiles;
  return kernels;
}

// A slice of a panel takes 32 KiB, so it stays in L1 while the bands of x pass.
constexpr GemmKernels kInPanels = [] {
  GemmKernels kernels = for_panels<Int8Engine, Dtype::i8>(amx_kernels<Int8Engine>(), 256, 384);
  kernels.panel.multiply_in_bands = multiply_panel_in_bands;
  return kernels;
}();

}  // namespace

extern constinit const GemmKernels kAmxFloats = amx_kernels<Bf16Engine>();
extern constinit const GemmKernels kAmxIntegers = with_panels(amx_kernels<Int8Engine>(), kInPanels);

}  // namespace genai_ops::cpu
