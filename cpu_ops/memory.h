// Scratch space.
#pragma once

#include <cstdint>

namespace genai_ops::cpu {

// Cache-line-aligned space for one call. The calling thread keeps it for its next call, which saves
// the page faults, unless it is unusually large. Throws std::bad_alloc.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  uint8_t* data() const { return data_; }

 private:
  uint8_t* data_;
};

}  // namespace genai_ops::cpu
