#pragma once

#include "c_api/boundary.h"

struct genai_ops_context {
  bool is_gpu() const { return backend.describe_device; }

  genai_ops::OpenBackend backend;
  genai_ops::DeviceQuery::Answer gpu;
  int32_t device;
  void (*warn)(void* user_data, const char* message);
  void* user_data;
};
