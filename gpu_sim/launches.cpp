#include "gpu_sim/launches.h"

#include <map>
#include <set>
#include <utility>

namespace genai_ops::sim {
namespace {

std::set<std::string> launches;
std::map<std::string, int64_t> last_blocks;
thread_local bool skips_kernels;

}  // namespace

std::mutex one_launch;
thread_local int current_device;

bool record(const std::string& unit, const void* stream, int64_t blocks) {
  last_blocks[unit] = blocks;
  launches.insert(unit + ' ' + std::to_string(current_device) + ' ' +
                  std::to_string(reinterpret_cast<uintptr_t>(stream)));
  return !skips_kernels;
}

#pragma GCC visibility push(default)
extern "C" {

// What has run since the last call: a line of "unit device stream" for each that differs.
const char* genai_ops_sim_take_launches() {
  thread_local std::string lines;
  const std::lock_guard lock(one_launch);
  lines.clear();
  for (const std::string& line : std::exchange(launches, {})) lines += line + "\n";
  return lines.c_str();
}

// How many blocks a unit's last launch had.
int64_t genai_ops_sim_last_blocks(const char* unit) {
  const std::lock_guard lock(one_launch);
  return last_blocks[unit];
}

// Lets a test see what a problem too large to simulate would launch.
void genai_ops_sim_skip_kernels(bool skips) { skips_kernels = skips; }

int genai_ops_sim_current_device() { return current_device; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace genai_ops::sim
