// What every function of the C interface does: it copies the caller's structs in, and turns
// exceptions into a status and a message.
#pragma once

#include <genai_ops/genai_ops.h>

#include <cstring>
#include <functional>
#include <string>

#include "core/caller.h"

namespace genai_ops::c_api {

struct BufferTooSmall : std::runtime_error {
  BufferTooSmall(const std::string& name, const void* buffer, size_t bytes, size_t needed)
      : runtime_error(name + (buffer ? " has " + std::to_string(bytes) + " bytes" : " is NULL") +
                      ", but this call needs " + std::to_string(needed) + " bytes") {}
};

genai_ops_status status_of(const char* function, const std::function<void()>& body);

[[noreturn]] inline void refuse(const std::string& message) {
  throw Error(Error::Kind::value, message);
}

template <class T>
T& required(T* pointer, const std::string& name) {
  if (!pointer) refuse(name + " is NULL, but is required");
  return *pointer;
}

void require_range(const std::string& name, int64_t value, int64_t least, int64_t most);

// When a struct gains a field, specialise this with the size that it first had.
template <class Struct>
inline constexpr size_t kFirstSize = sizeof(Struct);

// Fields that the caller's version of the struct lacks are zero.
template <class Struct>
Struct copy_of(const Struct* given, const std::string& name) {
  const size_t size = required(given, name).struct_size;
  if (size < kFirstSize<Struct> || size > sizeof(Struct)) {
    refuse(name + ".struct_size is " + std::to_string(size) + ", but must be its sizeof, " +
           std::to_string(sizeof(Struct)) +
           (size > sizeof(Struct) ? "; the header may be newer than the library" : ""));
  }
  Struct copy{};
  std::memcpy(&copy, given, size);
  return copy;
}

}  // namespace genai_ops::c_api
