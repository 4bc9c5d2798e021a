// Scratch space, and other dealings with raw memory.
#pragma once

#include <cstdint>
#include <cstring>

namespace genai_ops::cpu {

// Element `index` of an array that need not be aligned.
template <class T>
T read(const uint8_t* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, array + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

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
