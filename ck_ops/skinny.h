// Our own GEMM for the few rows of decoding, where only reading the weight takes time.
#pragma once

#include "ck_ops/instance.h"

namespace genai_ops::ck_ops {

inline constexpr const char* kSkinny = "skinny";
// A wave's load takes this many rows, and this many bytes of each.
inline constexpr int kSkinnyRows = 4, kSkinnyBytes = 256;

// The widest. Its N may also be halved, down to kSkinnyRows.
constexpr Tile skinny_tile(Dtype w_dtype) {
  return {kSkinnyRows, 16, kSkinnyBytes / int(size_of(w_dtype)), 1, 1, 16, {}, true};
}

void launch_skinny(const Work& work, void* stream);

}  // namespace genai_ops::ck_ops
