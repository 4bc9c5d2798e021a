// How a tile's threads share its copies, which follows from the few numbers of a table row.
#pragma once

#include <algorithm>
#include <type_traits>

#include "ck_ops/instance.h"

namespace genai_ops::ck_ops {

template <Tile kRow, class XType, class WType = XType>
struct Layout {
  static constexpr Tile kTile = kRow;
  using X = XType;  // Also the type that is multiplied.
  using W = WType;
  using Sum = std::conditional_t<std::is_same_v<X, int8_t>, int32_t, float>;

  // From global memory to LDS, 16 bytes at a time, with neighbouring threads along K.
  template <int kRows, class Element>
  struct Copy {
    static constexpr int kVector = 16 / sizeof(Element), kLdsVector = 16 / sizeof(X);
    static constexpr int kAlong = std::min(kTile.k / kVector, kTile.threads());
    static constexpr int kDown = kTile.threads() / kAlong;
    static_assert(kTile.k % (kAlong * kVector) == 0 && kRows % kDown == 0,
                  "the tile's threads cannot share its loads evenly: change its K or its waves");
  };
  using XCopy = Copy<kTile.m, X>;
  using WCopy = Copy<kTile.n, W>;

  // Matrix instructions for each wave.
  static constexpr int kRepeatM = kTile.m / (kTile.waves_m * kTile.mfma);
  static constexpr int kRepeatN = kTile.n / (kTile.waves_n * kTile.mfma);

  // Results pass through LDS in slices that give each thread at least one store.
  static constexpr int kShuffleN =
      std::clamp(64 * kTile.store / (kTile.mfma * kTile.mfma), 1, kRepeatN);
  static constexpr int kStoreAlong =
      std::min(kShuffleN * kTile.waves_n * kTile.mfma / kTile.store, kTile.threads());
  static constexpr int kStoreDown =
      std::min(kTile.threads() / kStoreAlong, kTile.waves_m* kTile.mfma);
};

}  // namespace genai_ops::ck_ops
