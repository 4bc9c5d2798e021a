// Runs a kernel: one block at a time, with a fiber for each of its threads.
//
// A wave runs as far as it can before the next one starts, first to last in even blocks and last to
// first in odd ones. Waves then drift as far apart as barriers allow, so a missing barrier shows.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace genai_ops::sim {

using Size = std::array<uint32_t, 3>;

// retarget.py writes these two structures.
struct Lds {
  uint8_t* data;  // Null ends a list.
  uint64_t bytes;
};

struct Kernel {
  const char *unit, *name;  // The unit is its source file.
  void (*entry)(void** arguments);
  const Lds* lds;
  uint32_t most_threads;
};

struct Lane;
// The lanes of a wave, by number. Those that did not reach the operation are null.
using Wave = std::span<Lane* const>;
using WaveOperation = void (*)(Wave);

struct Lane {
  Size id;
  uint32_t number;  // In its wave.
  void* operands;   // Of the wave operation that it waits at.
};

struct Dispatch {
  Size grid, block, block_id;
};

// Returns what went wrong, or nothing. One thread at a time may call it.
std::string run(const Kernel& kernel, Size grid, Size block, void** arguments);

// The rest is for the running kernel.
extern Lane* this_lane;
extern Dispatch dispatch;

// Waits for the wave, which carries out `operation` once. Where lanes wait at several sites, as
// they do in divergent branches, the site that comes first in the code goes first.
void meet(WaveOperation operation, const void* site, void* operands);
// Waits for every wave that has not ended.
void barrier();
// Abandons the launch.
[[noreturn]] void fail(const char* reason);

}  // namespace genai_ops::sim
