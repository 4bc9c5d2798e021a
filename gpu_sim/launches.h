// What both stand-in runtimes keep of their launches, for tests to ask about.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

namespace genai_ops::sim {

// A simulator runs one kernel at a time.
extern std::mutex one_launch;
extern thread_local int current_device;

// The caller holds `one_launch`. Returns whether the kernel should run.
bool record(const std::string& unit, const void* stream, int64_t blocks);

}  // namespace genai_ops::sim
