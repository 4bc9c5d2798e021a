#include "cpu_ops/mixed/operands.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace genai_ops::cpu {
namespace {

// Leaves whatever was there in the rows past the last.
void copy_codes(const GemmKernels& kernels, const Operand& w, int64_t first_row, int64_t rows,
                int64_t first_byte, int64_t bytes, uint8_t* panel) {
  int64_t done = 0;
  const int64_t lanes = kernels.blocking.lanes, stride = w.codes.row_bytes;
  const bool is_in_rows = !w.layout.is_tiled() && w.shuffle == Shuffle::none;
  if (is_fp8(w.element)) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t byte = 0; byte < bytes; byte += 4) {
        const uint32_t word = w.word(first_row + row, (first_byte + byte) / 4);
        for (int i = 0; i < 4; ++i) panel[(byte + i) * kPanelRows + row] = word >> 8 * i;
      }
    }
    return;
  }
  const uint8_t* const first = w.codes.row(first_row) + first_byte;
  if (is_in_rows && rows == kPanelRows && (reinterpret_cast<intptr_t>(first) | stride) % 4 == 0) {
    for (; done + 4 * lanes <= bytes; done += 4 * lanes) {
      for (int64_t row = 0; row < kPanelRows && done % kCacheLine == 0; ++row) {
        __builtin_prefetch(first + (kPanelRows + row) * stride + done, 0, 2);
      }
      for (int64_t row = 0; row < kPanelRows; row += lanes) {
        kernels.transpose(first + row * stride + done, stride / 4,
                          panel + done * kPanelRows + 4 * row, kPanelRows);
      }
    }
  }
  for (; done < bytes; done += 4) {
    for (int64_t row = 0; row < rows; ++row) {
      write(panel + done * kPanelRows, row, w.word(first_row + row, (first_byte + done) / 4));
    }
  }
}

template <class Bits>
void copy_scales(const BlockScales& scales, int64_t first_row, int64_t rows, int64_t first_block,
                 int64_t blocks, uint8_t* panel) {
  // A panel's rows are evenly spaced in every order.
  const uint8_t* const top = scales.data + scales.down(first_row);
  const int64_t stride = scales.down(first_row + 1) - scales.down(first_row);
  for (int64_t block = 0; block < blocks; ++block, panel += kPanelRows * sizeof(Bits)) {
    const uint8_t* const from = top + scales.along(first_block + block);
    if (stride == sizeof(Bits) && rows == kPanelRows) {
      __builtin_prefetch(from + 4 * kCacheLine, 0, 2);
      std::memcpy(panel, from, kPanelRows * sizeof(Bits));
      continue;
    }
    for (int64_t row = 0; row < kPanelRows; ++row) {
      write(panel, row, read<Bits>(from + std::min(row, rows - 1) * stride));
    }
  }
}

// A region may start and end within a block.
int64_t most_blocks(const Operand& w, int64_t depth) { return depth / w.block.value + 2; }

using Table = std::array<float, 256>;

const Table& values_of(Dtype element) {
  static const auto tables = [] {
    std::array<Table, 5> all;
    for (int code = 0; code < 256; ++code) {
      for (int type = 0; type < 4; ++type) all[type][code] = code_value(Dtype(type), code);
      all[4][code] = code_value(Dtype::e2m1, code & 15);
    }
    return all;
  }();
  return tables[is_fp8(element) ? int(element) : 4];
}

}  // namespace

bool is_in_panels(const Operand& w) { return w.layout == panel_layout(w.element); }

int64_t repacked_bytes(const Operand& w, int64_t rows, int64_t depth) {
  const int64_t of_a_row = bytes_of(w.element, depth) + 2 * most_blocks(w, depth) * kScaleBytes;
  return is_in_panels(w) ? 0 : round_up(rows, kPanelRows) * of_a_row;
}

Panels panels_of(const Kernels& kernels, const Operand& w, const Region& region, uint8_t* room) {
  const int64_t step = region.step, block = w.block.value;
  const int64_t first_block = w.block.quotient(region.first_k);
  const int64_t first_byte = bytes_of(w.element, region.first_k);
  const int shift = std::countr_zero<uint64_t>(step);
  Panels panels{.codes = nullptr,
                .panel_bytes = kPanelRows * w.codes.row_bytes,
                .count = ceil_div(region.rows, kPanelRows),
                .scale = {nullptr, w.scale.dtype, w.scale.panel_bytes},
                .zero = {nullptr, w.zero.dtype, w.zero.panel_bytes},
                .steps = region.depth >> shift,
                .step_runs = step / kRun,
                .block_steps = block >> shift,
                .steps_left = ((first_block + 1) * block - region.first_k) >> shift,
                .has_fp8_table = w.has_fp8_table};
  if (is_in_panels(w)) {
    panels.codes = w.codes.row(region.first_row) + first_byte * kPanelRows;
    panels.scale.data = w.scale.at(region.first_row, first_block);
    if (w.zero.data) panels.zero.data = w.zero.at(region.first_row, first_block);
    return panels;
  }

  const int64_t bytes = bytes_of(w.element, region.depth);
  const int64_t blocks = w.block.quotient(region.first_k + region.depth - 1) + 1 - first_block;
  const auto fill = [&](int64_t panel_bytes, auto copy) {
    const uint8_t* const start = room;
    for (int64_t row = 0; row < region.rows; row += kPanelRows, room += panel_bytes) {
      copy(region.first_row + row, std::min(region.rows - row, kPanelRows));
    }
    return start;
  };
  panels.panel_bytes = kPanelRows * bytes;
  panels.codes = fill(panels.panel_bytes, [&](int64_t row, int64_t rows) {
    copy_codes(kernels.floats, w, row, rows, first_byte, bytes, room);
  });
  for (const auto& [from, to] : {std::pair{&w.scale, &panels.scale}, {&w.zero, &panels.zero}}) {
    if (!from->data) continue;
    const int64_t size = size_of(from->dtype);
    const auto copy = size == 1   ? copy_scales<uint8_t>
                      : size == 2 ? copy_scales<uint16_t>
                                  : copy_scales<uint32_t>;
    to->panel_bytes = blocks * kPanelRows * size;
    to->data = fill(to->panel_bytes, [&, from = from](int64_t row, int64_t rows) {
      copy(*from, row, rows, first_block, blocks, room);
    });
  }
  return panels;
}

void read_row(const Kernels& kernels, const Operand& x, int64_t row, int64_t depth, float* values) {
  const uint8_t* codes = x.codes.row(row);
  if (x.element == Dtype::bf16) return kernels.floats.to_float[x.element](codes, values, depth);
  const Table& table = values_of(x.element);
  const int64_t block = x.scale.data ? x.block.value : depth;
  for (int64_t first = 0, index = 0; first < depth; first += block, ++index, values += block) {
    const uint8_t code = x.scale.data ? *x.scale.at(row, index) : 127;
    const float scale =
        x.scale.dtype == Dtype::e4m3fn ? values_of(Dtype::e4m3fn)[code] : e8m0_value(code);
    if (is_fp8(x.element)) {
      for (int64_t i = 0; i < block; ++i) values[i] = table[*codes++] * scale;
      continue;
    }
    for (int64_t i = 0; i < block; i += 2, ++codes) {
      values[i] = table[*codes] * scale, values[i + 1] = table[*codes >> 4] * scale;
    }
  }
}

}  // namespace genai_ops::cpu
