// Portable AMX intrinsics, for tests. They abort where the hardware would fault.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace genai_ops::cpu {
namespace {

struct EmulatedTile {
  int rows, row_bytes;
  uint32_t words[16][16];
};

thread_local EmulatedTile emulated_tiles[8];

inline void require_of_tiles(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "emulated AMX: %s\n", fault);
  std::abort();
}

inline EmulatedTile& configured_tile(int index) {
  require_of_tiles(index < 8 && emulated_tiles[index].rows > 0, "the tile is not configured");
  return emulated_tiles[index];
}

inline void _tile_release() { std::memset(emulated_tiles, 0, sizeof(emulated_tiles)); }

// Byte 0 is the palette, 16 to 47 the bytes in a row of each tile, and 48 to 63 their rows.
inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  require_of_tiles(bytes[0] == 1, "the palette is not 1");
  _tile_release();
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] + 256 * bytes[17 + 2 * i], rows = bytes[48 + i];
    require_of_tiles(i < 2 || bytes[i] == 0, "a reserved byte is set");
    require_of_tiles(rows <= (i < 8 ? 16 : 0) && row_bytes <= 64 && !rows == !row_bytes,
                     "a tile's shape is not allowed");
    if (i < 8) emulated_tiles[i] = {rows, row_bytes, {}};
  }
}

inline void _tile_zero(int index) {
  std::memset(configured_tile(index).words, 0, sizeof(EmulatedTile::words));
}

inline void _tile_loadd(int index, const void* from, int64_t stride) {
  EmulatedTile& tile = configured_tile(index);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.words[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
  }
}

inline void _tile_stream_loadd(int index, const void* from, int64_t stride) {
  _tile_loadd(index, from, stride);
}

inline void _tile_stored(int index, void* to, int64_t stride) {
  const EmulatedTile& tile = configured_tile(index);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile.words[row], tile.row_bytes);
  }
}

inline float flushed_float(uint32_t bits) {
  return __builtin_bit_cast(float, bits & 0x7F800000 ? bits : bits & 0x80000000);
}

// sums[m][n] = add(sums[m][n], row m of a, column n of b), for each word of the sums.
template <class Add>
void multiply_tiles(int sums_index, int a_index, int b_index, Add add) {
  require_of_tiles(sums_index != a_index && sums_index != b_index && a_index != b_index,
                   "the three tiles are not distinct");
  EmulatedTile& sums = configured_tile(sums_index);
  const EmulatedTile &a = configured_tile(a_index), &b = configured_tile(b_index);
  require_of_tiles(
      sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
      "the tiles' shapes do not match");
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.row_bytes / 4; ++n) {
      sums.words[m][n] = add(sums.words[m][n], a.words[m], b, n);
    }
  }
}

inline void _tile_dpbf16ps(int sums, int a, int b) {
  multiply_tiles(
      sums, a, b, [](uint32_t sum, const uint32_t* row, const EmulatedTile& other, int n) {
        float even = 0, odd = 0;
        for (int k = 0; k < other.rows; ++k) {
          even += flushed_float(row[k] << 16) * flushed_float(other.words[k][n] << 16);
          odd += flushed_float(row[k] & 0xFFFF0000) * flushed_float(other.words[k][n] & 0xFFFF0000);
        }
        return __builtin_bit_cast(uint32_t, flushed_float(sum) + (even + odd));
      });
}

// Bytes of a, and signed bytes of b.
template <class Byte>
void multiply_byte_tiles(int sums, int a, int b) {
  multiply_tiles(sums, a, b,
                 [](uint32_t sum, const uint32_t* row, const EmulatedTile& other, int n) {
                   for (int k = 0; k < other.rows; ++k) {
                     for (int shift = 0; shift < 32; shift += 8) {
                       sum += Byte(row[k] >> shift) * int8_t(other.words[k][n] >> shift);
                     }
                   }
                   return sum;
                 });
}

inline void _tile_dpbusd(int sums, int a, int b) { multiply_byte_tiles<uint8_t>(sums, a, b); }
inline void _tile_dpbssd(int sums, int a, int b) { multiply_byte_tiles<int8_t>(sums, a, b); }

}  // namespace
}  // namespace genai_ops::cpu
