// Packs a weight into a layout, or unpacks it.
#include <cstring>

#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

// For the layouts whose tiles are one `Unit` deep, where a call of memcpy for each would be slow.
template <int64_t kRows, class Unit>
void pack_panels(const PackProblem& p, int threads) {
  constexpr int64_t kSize = sizeof(Unit);
  const int64_t bytes = bytes_of(p.dtype, p.k), stride = round_up(bytes, kSize);
  parallel_for(ceil_div(p.n, kRows), threads_for(4.0 * p.n * bytes, threads), [&](int64_t panel) {
    uint8_t* const packed = p.packed + panel * kRows * stride;
    if (!p.unpacks && bytes) std::memset(packed, 0, kRows * stride);
    for (int64_t row = 0; row < std::min(kRows, p.n - panel * kRows); ++row) {
      uint8_t* const plain = p.plain.row(panel * kRows + row);
      const auto move = [&, unpacks = p.unpacks](int64_t byte, int64_t count) {
        uint8_t* const place = packed + byte * kRows + row * kSize;
        std::memcpy(unpacks ? plain + byte : place, unpacks ? place : plain + byte, count);
      };
      const int64_t whole = bytes / kSize * kSize;
      for (int64_t byte = 0; byte < whole; byte += kSize) move(byte, kSize);
      if (whole < bytes) move(whole, bytes - whole);
    }
  });
}

}  // namespace

void pack(const Kernels&, const PackProblem& p, int threads) {
  const WeightLayout& layout = p.layout;
  if (layout == k16x4) return pack_panels<16, uint32_t>(p, threads);
  if (layout == k16x2) return pack_panels<16, uint16_t>(p, threads);
  if (layout == k16x1) return pack_panels<16, uint8_t>(p, threads);
  if (layout == k32x2) return pack_panels<32, uint16_t>(p, threads);
  if (layout == k32x4) return pack_panels<32, uint32_t>(p, threads);
  const int64_t bytes = bytes_of(p.dtype, p.k), stride = layout.row_bytes(p.dtype, p.k);
  const int64_t run = layout.is_tiled() ? layout.depth : stride;  // Of adjacent bytes.
  const int64_t rows = p.unpacks ? p.n : layout.padded_rows(p.n);
  parallel_for(rows, threads_for(2.0 * rows * stride, threads), [&](int64_t row) {
    uint8_t* packed = p.packed + layout.offset(stride, row, 0);
    for (int64_t byte = 0; byte < stride; byte += run, packed += run * layout.rows) {
      const int64_t count = row < p.n ? std::min(run, bytes - byte) : 0;
      if (!p.unpacks && count < run) std::memset(packed + count, 0, run - count);
      if (count == 0) continue;
      uint8_t *const plain = p.plain.row(row) + byte, *const to = p.unpacks ? plain : packed;
      std::memcpy(to, p.unpacks ? packed : plain, count);
      for (int64_t i = 0; layout.halved && i < count; ++i) {
        to[i] = p.unpacks ? fnuz_as_fn(to[i]) : fn_as_fnuz(to[i]);
      }
    }
  });
}

}  // namespace genai_ops::cpu
