#include "gpu_sim/machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <boost/context/detail/fcontext.hpp>
#include <cfenv>
#include <cstring>

#include "gpu_ops/target.h"

namespace genai_ops::sim {

Lane* this_lane;
Dispatch dispatch;

namespace {

// Boost's fiber class unwinds an abandoned stack, which a kernel's frames cannot take.
namespace context = boost::context::detail;
using gpu::kWave;

enum class State { ready, at_operation, at_barrier, ended };

struct Fiber : Lane {
  context::fcontext_t resume;
  State state;
  WaveOperation operation;
  const void* site;
};

constexpr uint32_t kMostThreads = 1024;
Fiber fibers[kMostThreads];
context::fcontext_t scheduler;
const Kernel* kernel;
void** arguments;
const char* failure;

Fiber& this_fiber() { return static_cast<Fiber&>(*this_lane); }

void pause(State state) {
  this_fiber().state = state;
  scheduler = context::jump_fcontext(scheduler, nullptr).fctx;
}

void start(context::transfer_t from) {
  scheduler = from.fctx;
  kernel->entry(arguments);
  pause(State::ended);
}

// Only the pages that a kernel touches take memory.
constexpr size_t kStackBytes = 1 << 20;
char* const stacks =
    static_cast<char*>(mmap(nullptr, kMostThreads* kStackBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

context::fcontext_t new_context(uint32_t thread) {
  // Stacks that all began on a page's edge would fight over the same cache sets.
  const size_t bytes = kStackBytes - thread % 64 * 832;
  return context::make_fcontext(stacks + thread * kStackBytes + bytes, bytes, start);
}

// Until each lane has ended or reached a barrier.
void run_wave(std::span<Fiber> wave) {
  for (;;) {
    const Fiber* first = nullptr;
    for (Fiber& fiber : wave) {
      if (fiber.state == State::ready) {
        this_lane = &fiber;
        fiber.resume = context::jump_fcontext(fiber.resume, nullptr).fctx;
        if (failure) return;
      }
      if (fiber.state == State::at_operation && (!first || fiber.site < first->site))
        first = &fiber;
    }
    if (!first) return;
    std::array<Lane*, kWave> active{};
    for (Fiber& fiber : wave) {
      if (fiber.state != State::at_operation || fiber.site != first->site) continue;
      active[fiber.number] = &fiber;
      fiber.state = State::ready;
    }
    this_lane = nullptr;
    first->operation(active);
  }
}

void run_block(std::span<Fiber> threads, bool backwards) {
  // What another kernel left behind. As the architecture's FP8 it is NaN, and on gfx950 as any
  // float.
  const int stale = gpu::kOwnFp8 == Dtype::e4m3fnuz ? 0x80 : 0xFF;
  for (const Lds* lds = kernel->lds; lds->data; ++lds) std::memset(lds->data, stale, lds->bytes);
  const auto [x, y, z] = dispatch.block;
  for (uint32_t i = 0; i < threads.size(); ++i) {
    threads[i] = {{{i % x, i / x % y, i / x / y}, i % kWave, nullptr},
                  new_context(i),
                  State::ready,
                  nullptr,
                  nullptr};
  }
  const size_t waves = (threads.size() + kWave - 1) / kWave;
  for (bool waiting = true; waiting;) {
    for (size_t i = 0; i < waves && !failure; ++i) {
      const size_t first = (backwards ? waves - 1 - i : i) * kWave;
      run_wave(threads.subspan(first, std::min<size_t>(kWave, threads.size() - first)));
    }
    if (failure) return;
    waiting = false;
    for (Fiber& fiber : threads) {
      if (fiber.state == State::at_barrier) fiber.state = State::ready, waiting = true;
    }
  }
}

}  // namespace

std::string run(const Kernel& to_run, Size grid, Size block, void** its_arguments) {
  const uint64_t threads = uint64_t{block[0]} * block[1] * block[2];
  const uint64_t blocks = uint64_t{grid[0]} * grid[1] * grid[2];
  if (blocks == 0 || threads == 0 || threads > std::min(to_run.most_threads, kMostThreads)) {
    return std::to_string(blocks) + " blocks of " + std::to_string(threads) + " threads cannot run";
  }
  if (stacks == MAP_FAILED) return "there is no room for the threads' stacks";
  kernel = &to_run, arguments = its_arguments, failure = nullptr;
  // A GPU keeps subnormals, whatever the caller has asked of the CPU.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  for (uint64_t i = 0; i < blocks && !failure; ++i) {
    dispatch = {
        grid,
        block,
        {uint32_t(i % grid[0]), uint32_t(i / grid[0] % grid[1]), uint32_t(i / grid[0] / grid[1])}};
    run_block({fibers, threads}, i % 2);
  }
  std::fesetenv(&callers);
  return failure ? failure : "";
}

void meet(WaveOperation operation, const void* site, void* operands) {
  Fiber& fiber = this_fiber();
  fiber.operation = operation, fiber.site = site, fiber.operands = operands;
  pause(State::at_operation);
}

void barrier() { pause(State::at_barrier); }

void fail(const char* reason) {
  failure = reason;
  pause(State::ended);
  __builtin_unreachable();
}

}  // namespace genai_ops::sim
