// Shares out a buffer of the caller's.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "c_api/boundary.h"
#include "core/huge_pages.h"

namespace genai_ops::c_api {

class Arena {
 public:
  enum class Source {
    buffer,
    heap,
    nowhere  // It only counts, and gives addresses that nothing may read.
  };
  struct Exhausted {};
  static constexpr size_t kAlignment = 256;  // As a GPU's allocator has it.

  Arena(Source source, void* buffer, size_t bytes)
      : source_(source), start_(reinterpret_cast<uintptr_t>(buffer)), bytes_(buffer ? bytes : 0) {}

  uint8_t* take(size_t bytes) {
    if (!bytes) return nullptr;
    const size_t offset = used_;
    used_ += round_up(bytes, kAlignment);
    if (source_ == Source::nowhere) return reinterpret_cast<uint8_t*>(kNowhere + offset);
    if (source_ == Source::heap) return allocate(bytes);
    const size_t skipped = -start_ % kAlignment;
    if (skipped + used_ > bytes_) throw Exhausted{};
    return reinterpret_cast<uint8_t*>(start_ + skipped + offset);
  }

  // For all that was taken, from a buffer of any alignment.
  size_t bytes_needed() const { return used_ ? used_ + kAlignment : 0; }

  bool overlaps(const void* first, size_t bytes) const {
    const uintptr_t other = reinterpret_cast<uintptr_t>(first);
    if (source_ != Source::buffer || !bytes || !bytes_) return false;
    return other < start_ ? start_ - other < bytes : other - start_ < bytes_;
  }
  bool overlaps(const Arena& other) const {
    return other.source_ == Source::buffer &&
           overlaps(reinterpret_cast<const void*>(other.start_), other.bytes_);
  }

 private:
  static constexpr uintptr_t kNowhere = uintptr_t{1} << 62;

  uint8_t* allocate(size_t bytes) {
    uint8_t* const block = owned_.emplace_back(new uint8_t[bytes + kAlignment]).get();
    use_huge_pages(block, bytes);
    return block + -reinterpret_cast<uintptr_t>(block) % kAlignment;
  }

  Source source_;
  uintptr_t start_;
  size_t bytes_, used_ = 0;
  std::vector<std::unique_ptr<uint8_t[]>> owned_;
};

}  // namespace genai_ops::c_api
