// What every back end's C interface does: it turns exceptions into messages.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "core/backend.h"

namespace genai_ops {

template <class Body>
const char* error_of(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory for scratch space";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

inline void require_abi(int32_t abi) {
  if (abi == kBackendAbi) return;
  throw std::runtime_error("the library is from another build of genai_ops; reinstall");
}

}  // namespace genai_ops
