#include "cpu_ops/isa/instruction_sets.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#if defined(__x86_64__) && !defined(GENAI_OPS_EMULATE)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace genai_ops::cpu {

// Each folder defines some of these.
extern const GemmKernels kGenericFloats, kAvx2Floats, kZenFloats, kAvx512Floats, kAvx512Bf16Floats,
    kZenBf16Floats, kAmxFloats;
extern const GemmKernels kGenericIntegers, kAvx2Integers, kAvx512Integers, kVnniIntegers,
    kZenVnniIntegers, kAmxIntegers;
extern const MixedKernels kGenericMixedFloats, kAvx2MixedFloats, kAvx512MixedFloats,
    kAvx512Bf16MixedFloats, kAmxMixedFloats;
extern const MixedKernels kGenericMixedIntegers, kAvx2MixedIntegers, kAvx512MixedIntegers,
    kVnniMixedIntegers, kAmxMixedIntegers;
extern const QuantizeKernels kGenericQuantize, kAvx2Quantize, kAvx512Quantize, kAvx512Bf16Quantize;
extern const TbeKernels kGenericTbe, kAvx2Tbe, kZenAvx2Tbe, kAvx512Tbe, kZenTbe;
extern const BucketizeKernels kAvx2Bucketize, kAvx512Bucketize;

namespace {

constexpr BucketizeKernels kGenericBucketize{};

bool always() { return true; }

#if defined(GENAI_OPS_EMULATE)

#define GENAI_X86(usable, ...) {__VA_ARGS__}, always

#elif defined(__x86_64__)

#define GENAI_X86(usable, ...) {__VA_ARGS__}, usable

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

bool is_zen() {
  constexpr unsigned kFirstZenFamily = 0x17;
  const unsigned version = cpuid(1).eax, family = (version >> 8 & 0xF) + (version >> 20 & 0xFF);
  return has_avx2() && __builtin_cpu_is("amd") && family >= kFirstZenFamily;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

bool has_avx512bf16() {
  return has_vnni() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

bool is_zen_with_bf16() { return is_zen() && has_avx512bf16(); }

bool has_amx() {
#ifdef __linux__
  constexpr unsigned kTilesInt8AndBf16 = 1u << 24 | 1u << 25 | 1u << 22;
  // Linux kills a process that touches the tiles without asking first.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return has_avx512bf16() && (cpuid(7).edx & kTilesInt8AndBf16) == kTilesInt8AndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#else

// An x86 set keeps its name on other CPUs, so that the same limit works everywhere.
#define GENAI_X86(...)                                                               \
  {kGenericFloats,   kGenericIntegers, {kGenericMixedFloats, kGenericMixedIntegers}, \
   kGenericQuantize, kGenericTbe,      kGenericBucketize},                           \
      [] { return false; }

#endif

// From worst to best.
const InstructionSet kSets[] = {
    {"generic",
     "generic",
     {kGenericFloats,
      kGenericIntegers,
      {kGenericMixedFloats, kGenericMixedIntegers},
      kGenericQuantize,
      kGenericTbe,
      kGenericBucketize},
     always},
    {"avx2", "avx2-base",
     GENAI_X86(has_avx2, kAvx2Floats, kAvx2Integers, {kAvx2MixedFloats, kAvx2MixedIntegers},
               kAvx2Quantize, kAvx2Tbe, kAvx2Bucketize)},
    {"avx2", "avx2-zen",
     GENAI_X86(is_zen, kZenFloats, kAvx2Integers, {kAvx2MixedFloats, kAvx2MixedIntegers},
               kAvx2Quantize, kZenAvx2Tbe, kAvx2Bucketize)},
    {"avx512", "avx512-base",
     GENAI_X86(has_avx512, kAvx512Floats, kAvx512Integers,
               {kAvx512MixedFloats, kAvx512MixedIntegers}, kAvx512Quantize, kAvx512Tbe,
               kAvx512Bucketize)},
    {"avx512", "avx512-vnni",
     GENAI_X86(has_vnni, kAvx512Floats, kVnniIntegers, {kAvx512MixedFloats, kVnniMixedIntegers},
               kAvx512Quantize, kAvx512Tbe, kAvx512Bucketize)},
    // Intel multiplies pairs of bf16 at half the rate of fp32, so they pay only where the time goes
    // on widening.
    {"avx512bf16", "avx512bf16-base",
     GENAI_X86(has_avx512bf16, kAvx512Floats, kVnniIntegers,
               {kAvx512MixedFloats, kVnniMixedIntegers}, kAvx512Bf16Quantize, kAvx512Tbe,
               kAvx512Bucketize, kAvx512Bf16Floats)},
    {"avx512bf16", "avx512bf16-zen",
     GENAI_X86(is_zen_with_bf16, kZenBf16Floats, kZenVnniIntegers,
               {kAvx512Bf16MixedFloats, kVnniMixedIntegers}, kAvx512Bf16Quantize, kZenTbe,
               kAvx512Bucketize, kZenBf16Floats, kAvx512Floats)},
    {"amx", "amx",
     GENAI_X86(has_amx, kAmxFloats, kAmxIntegers, {kAmxMixedFloats, kAmxMixedIntegers},
               kAvx512Bf16Quantize, kAvx512Tbe, kAvx512Bucketize, kAmxFloats, kAvx512Floats)},
};

}  // namespace

const InstructionSet& best_instruction_set(std::string_view limit, bool may_be_unusable) {
  const InstructionSet* best = nullptr;
  std::string names;
  for (const InstructionSet& set : kSets) {
    if (limit.empty() || limit == set.name || limit == set.variant) best = &set;
    if (!names.ends_with(set.name)) names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  if (!best) {
    throw std::invalid_argument("'" + std::string(limit) +
                                "' is not an instruction set; choose one of " + names);
  }
  while (!may_be_unusable && !best->usable()) --best;
  return *best;
}

const char* all_variants() {
  static const std::string names = [] {
    std::string text;
    for (const InstructionSet& set : kSets)
      text.append(text.empty() ? "" : " ").append(set.variant);
    return text;
  }();
  return names.c_str();
}

// Each is named after the first variant that has it. No two variants have the same GEMMs.
KernelSets kernel_sets(const InstructionSet& set) {
  const auto first_with = [&](auto table_of) {
    const auto of_set = [&](const InstructionSet& each) { return table_of(each.kernels); };
    return std::ranges::find(kSets, of_set(set), of_set)->variant;
  };
  return {set.variant, first_with([](const Kernels& k) { return &k.quantize; }),
          first_with([](const Kernels& k) { return &k.tbe; }),
          first_with([](const Kernels& k) { return &k.bucketize; })};
}

}  // namespace genai_ops::cpu
