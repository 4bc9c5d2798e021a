#include "c_api/boundary.h"

#include <cstdio>

namespace genai_ops::c_api {
namespace {

// Not a string, so that reporting an error needs no memory.
thread_local char last_error[2048];

genai_ops_status failed(genai_ops_status status, const char* function, const char* reason) {
  // The core's messages name the function already.
  const bool is_named = std::string_view(reason).starts_with(function);
  std::snprintf(last_error, sizeof(last_error), "%s%s%s", is_named ? "" : function,
                is_named ? "" : ": ", reason);
  return status;
}

}  // namespace

genai_ops_status status_of(const char* function, const std::function<void()>& body) {
  try {
    body();
    last_error[0] = 0;
    return GENAI_OPS_OK;
  } catch (const Error& error) {
    constexpr genai_ops_status kByKind[] = {GENAI_OPS_BAD_DTYPE, GENAI_OPS_BAD_ARGUMENT,
                                            GENAI_OPS_FAILED, GENAI_OPS_UNAVAILABLE};
    return failed(kByKind[int(error.kind)], function, error.what());
  } catch (const BufferTooSmall& error) {
    return failed(GENAI_OPS_BUFFER_TOO_SMALL, function, error.what());
  } catch (const std::bad_alloc&) {
    return failed(GENAI_OPS_FAILED, function, "out of memory");
  } catch (const std::exception& error) {
    return failed(GENAI_OPS_FAILED, function, error.what());
  }
}

void require_range(const std::string& name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  refuse(name + " is " + std::to_string(value) + ", but must be from " + std::to_string(least) +
         " to " + std::to_string(most));
}

}  // namespace genai_ops::c_api

const char* genai_ops_last_error() { return genai_ops::c_api::last_error; }
const char* genai_ops_version() { return GENAI_OPS_VERSION; }
