#include "cpu_ops/isa/detect.h"

#include <stdexcept>
#include <string>

#if defined(__x86_64__) && !defined(GENAI_OPS_EMULATE)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace genai_ops::cpu {
namespace {

bool always() { return true; }

#if defined(GENAI_OPS_EMULATE)

constexpr auto has_avx2 = always, has_avx512 = always, has_avx512bf16 = always, has_amx = always;

#elif defined(__x86_64__)

struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Registers cpuid(unsigned leaf) {
  Registers r;
  __get_cpuid_count(leaf, 0, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

// __builtin_cpu_supports also checks that the operating system saves the registers.
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         (cpuid(1).ecx & bit_F16C);
}

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512bf16() {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

bool has_amx() {
#ifdef __linux__
  constexpr unsigned kTilesAndBf16 = 1u << 24 | 1u << 22;
  // Linux kills a process that touches the tiles without asking first.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return (cpuid(7).edx & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#endif

// Each set needs all those before it.
const InstructionSet kSets[] = {
    {"generic", &kGenericKernels, always},
#if defined(__x86_64__) || defined(GENAI_OPS_EMULATE)
    {"avx2", &kAvx2Kernels, has_avx2},
    {"avx512", &kAvx512Kernels, has_avx512},
    {"avx512bf16", &kAvx512Bf16Kernels, has_avx512bf16},
    {"amx", &kAmxKernels, has_amx},
#else
    {"avx2", nullptr, nullptr},
    {"avx512", nullptr, nullptr},
    {"avx512bf16", nullptr, nullptr},
    {"amx", nullptr, nullptr},
#endif
};

}  // namespace

const InstructionSet& best_instruction_set(std::string_view limit) {
  const InstructionSet* last = limit.empty() ? std::end(kSets) - 1 : nullptr;
  std::string names;
  for (const InstructionSet& set : kSets) {
    if (limit == set.name) last = &set;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  if (!last) {
    throw std::invalid_argument("'" + std::string(limit) +
                                "' is not an instruction set; choose one of " + names);
  }
  const InstructionSet* best = kSets;
  while (best < last && best[1].kernels && best[1].usable()) ++best;
  return *best;
}

}  // namespace genai_ops::cpu
