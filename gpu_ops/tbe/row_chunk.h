// Sixteen bytes of a table's row, from an index to the results.
#pragma once

#include "gpu_ops/elements.h"

namespace genai_ops::gpu {

// Writes the first `count` of four results.
GENAI_DEVICE void store_four(uint8_t* row, Dtype dtype, int column, int count,
                             const float* values) {
  Packed<4, 4> wide;
  Packed<4, 2> narrow{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    wide.words[i] = bits_of(values[i]);
    narrow.set(i, dtype == Dtype::f16 ? f16_bits(values[i]) : bf16_bits(values[i]));
  }
  const int size = dtype == Dtype::f32 ? 4 : 2;
  uint8_t* const to = row + column * size;
  if (count >= 4 && (reinterpret_cast<uintptr_t>(to) & (4 * size - 1)) == 0) {
    return size == 4 ? wide.store(to) : narrow.store(to);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) write_bits(to, dtype, i, size == 4 ? wide.words[i] : narrow.get(i));
  }
}

template <RowFormat kFormat>
struct RowChunk {
  static constexpr int kBits = code_bits(kFormat), kElements = 8 * kChunk / kBits;

  // A null row is all zeros.
  GENAI_DEVICE static RowChunk load(const uint8_t* row, int64_t row_bytes, int chunk) {
    if (!row) return {};
    RowChunk loaded{load_chunk(row + chunk * kChunk, row_bytes - chunk * kChunk), 0};
    if constexpr (header_bytes(kFormat) > 0) {
      loaded.header = reinterpret_cast<uintptr_t>(row) % 4 == 0
                          ? read<uint32_t>(row)
                          : row[0] | row[1] << 8 | row[2] << 16 | uint32_t(row[3]) << 24;
    }
    return loaded;
  }

  GENAI_DEVICE void add_to(float (&sums)[kElements], float weight, TableFp8 fp8) const {
    const float scale = f16_value(header) * weight, bias = f16_value(header >> 16) * weight;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const uint32_t code = bytes.words[i * kBits / 32] >> i * kBits % 32 & ~0u >> (32 - kBits);
      sums[i] = header_bytes(kFormat) ? fmaf(scale, code, sums[i] + bias)
                                      : fmaf(weight, value(code, fp8), sums[i]);
    }
  }

  GENAI_DEVICE static float value(uint32_t code, TableFp8 fp8) {
    if (kFormat != RowFormat::fp8) {
      return value_of(kFormat == RowFormat::f16    ? Dtype::f16
                      : kFormat == RowFormat::bf16 ? Dtype::bf16
                                                   : Dtype::f32,
                      code);
    }
    // In an fp32's fields the bits keep their meaning, subnormals too, apart from the bias.
    return float_of((code & 0x7F) << (23 - fp8.mantissa_bits) | (code & 0x80) << 24) *
           float_of((254 - fp8.exponent_bias) << 23);
  }

  // The first chunk's first elements are the header's bytes, and the last may pass the row's end.
  GENAI_DEVICE static void store(const float (&values)[kElements], uint8_t* y, Dtype dtype, int dim,
                                 int chunk) {
    const int first = chunk * kElements - 8 * header_bytes(kFormat) / kBits;
#pragma unroll
    for (int i = 0; i < kElements; i += 4) {
      if (first + i >= 0 && first + i < dim)
        store_four(y, dtype, first + i, dim - first - i, values + i);
    }
  }

  Chunk bytes;
  uint32_t header;
};

}  // namespace genai_ops::gpu
