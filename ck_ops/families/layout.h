// How a tile's threads share its copies, which follows from the few numbers of a table row.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "ck_ops/instance.h"

namespace genai_ops::ck_ops {

template <Tile kRow, Dtype kXType, Dtype kWType>
struct Layout {
  static constexpr Tile kTile = kRow;
  static constexpr Dtype kX = kXType, kW = kWType;  // X's is also the type that is multiplied.

  // From global memory to LDS, 16 bytes at a time, with neighbouring threads along K.
  template <int kRows, Dtype kElement>
  struct Copy {
    static constexpr int kVector = 16 / size_of(kElement), kLdsVector = 16 / size_of(kX);
    static constexpr int kAlong = std::min(kTile.k / kVector, kTile.threads());
    static constexpr int kDown = kTile.threads() / kAlong;
    static_assert(kTile.k % (kAlong * kVector) == 0 && kRows % kDown == 0,
                  "the tile's threads cannot share its loads evenly: change its K or its waves");
  };
  using XCopy = Copy<kTile.m, kX>;
  using WCopy = Copy<kTile.n, kW>;

  // Matrix instructions for each wave.
  static constexpr int kRepeatM = kTile.m / (kTile.waves_m * kTile.mfma);
  static constexpr int kRepeatN = kTile.n / (kTile.waves_n * kTile.mfma);

  // Sums pass through LDS in strips as wide as the tile. Every thread takes the same run of columns
  // from a few neighbouring rows of each strip, 4 to 15 columns long.
  static constexpr int kStripRows = kTile.waves_m * kTile.mfma;
  static constexpr int kRunsAlong =
      std::max<int>(kTile.threads() / kStripRows, std::bit_floor(kTile.n / 8u));
  static constexpr int kRunsDown = kTile.threads() / kRunsAlong;
  static constexpr int kRun = kTile.n / kRunsAlong, kRunsInAStrip = kStripRows / kRunsDown;
  static constexpr int kSumsAtOnce = std::gcd(kRun, 4);
  static_assert(kTile.n % (2 * kRunsAlong) == 0 && kStripRows % kRunsDown == 0,
                "the tile's threads cannot share its stores evenly: change its N or its waves");
};

}  // namespace genai_ops::ck_ops
