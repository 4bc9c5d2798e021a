#pragma once

#include <sys/mman.h>

#include "core/arrays.h"

namespace genai_ops {

inline constexpr int64_t kHugePage = 2 << 20;

// Asks for the whole huge pages within this memory to be such, where they are yet to be touched.
inline void use_huge_pages([[maybe_unused]] uint8_t* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t skipped = -reinterpret_cast<intptr_t>(data) & (kHugePage - 1);
  const int64_t pages = (bytes - skipped) / kHugePage;
  if (pages > 0) madvise(data + skipped, pages * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace genai_ops
