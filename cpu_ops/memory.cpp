#include "cpu_ops/memory.h"

#include <cstdlib>
#include <memory>
#include <new>

#include "core/huge_pages.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kLargestKept = 0;  // Space left over from a larger call would hide an overrun.
#else
constexpr int64_t kLargestKept = 128 << 20;
#endif

struct Kept {
  std::unique_ptr<uint8_t, decltype(&std::free)> data{nullptr, std::free};
  int64_t bytes = 0;
};

thread_local Kept kept_for[2];

}  // namespace

Scratch::Scratch(int64_t bytes, Use use) : use_(use) {
  Kept& kept = kept_for[use];
  if (bytes > kept.bytes || !kept.data) {
    kept = {};
    // On huge pages a block also spreads evenly over the sets of L2, which is physically indexed.
    const int64_t alignment = kLargestKept && bytes >= kHugePage / 4 ? kHugePage : kCacheLine;
    const int64_t size = round_up(bytes + (bytes == 0), alignment);
    kept.data.reset(static_cast<uint8_t*>(std::aligned_alloc(alignment, size)));
    if (!kept.data) throw std::bad_alloc();
    kept.bytes = size;
    use_huge_pages(kept.data.get(), size);
  }
  data_ = kept.data.get();
}

Scratch::~Scratch() {
  if (kept_for[use_].bytes > kLargestKept) kept_for[use_] = {};
}

}  // namespace genai_ops::cpu
