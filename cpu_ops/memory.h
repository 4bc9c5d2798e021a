// Scratch space.
#pragma once

#include <cstdint>

namespace genai_ops::cpu {

// Goes between buffers that different threads keep sweeping. Without it, a core's prefetcher runs
// off the end of its own and takes the next core's lines away.
#ifdef __SANITIZE_ADDRESS__
inline constexpr int64_t kThreadGapBytes = 0;  // It would hide an overrun.
#else
inline constexpr int64_t kThreadGapBytes = 4096;
#endif

// Cache-line-aligned space for one call. The calling thread keeps it for its next call, which saves
// the page faults, unless it is unusually large. Throws std::bad_alloc.
class Scratch {
 public:
  // A thread may hold one of each at a time.
  enum Use { kInnermost, kAroundOthers };

  explicit Scratch(int64_t bytes, Use use = kInnermost);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  uint8_t* data() const { return data_; }

 private:
  Use use_;
  uint8_t* data_;
};

}  // namespace genai_ops::cpu
