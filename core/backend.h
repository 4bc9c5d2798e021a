// The C interface of a back end: a shared library that knows nothing of torch or Python.
#pragma once

#include <cstdint>

#include "core/bucketize.h"
#include "core/problems.h"
#include "core/tbe.h"

namespace genai_ops {

// Raise this with any change to this file or to the descriptors.
inline constexpr int32_t kBackendAbi = 10;

struct CopyProblem;
struct DownloadProblem;
struct Int4Problem;
struct MicroscaleProblem;
struct TopKSortProblem;
struct GatherProblem;
struct ScatterAddProblem;
struct MoeProblem;
struct AttentionInputsProblem;
struct BlockOutputProblem;

// A launch that a call would make.
struct Step {
  constexpr Step(const char* name) : kernel(name) {}
  constexpr Step(const char* name, int64_t m, int64_t n, int64_t k, int64_t count)
      : kernel(name), tile{m, n, k}, blocks(count) {}

  const char* kernel;    // It starts with "copy" if it only brings an operand into another form.
  int64_t tile[3] = {};  // A GEMM's M, N and K.
  int64_t blocks = 0;
  int64_t k_slices = 0;  // That this launch runs, if K is split.
};

// Hears of each launch in place of its running.
struct Explainer {
  void (*on_step)(void* listener, const Step& step);
  void* listener;
  const char* architecture;
  int32_t units;  // Of the device, or 0 for the architecture's usual count.

  void operator()(const Step& step) const { on_step(listener, step); }
};

// Where a call runs.
struct Launch {
  const void* target;             // Backend::target.
  int32_t threads;                // How many host threads the call may use.
  int32_t* clamp_flag = nullptr;  // A CPU kernel that clamps a count sets it to 1.
  const char* choice = "";        // One of Backend::choices, to use wherever it can run.

  // The rest is for GPUs.
  int32_t device = 0;
  void* stream = nullptr;
  // Gives memory, aligned to 64 bytes, for what this call puts on the stream; or null.
  uint8_t* (*allocate)(void* caller, int64_t bytes) = nullptr;
  void (*warn)(void* caller, const char* message) = nullptr;
  void* caller = nullptr;

  const Explainer* explainer = nullptr;  // If set, no operand and no device is touched.
};

// Entry points never throw. They return null, or a message that lives until the thread's next call.
template <class Problem>
using Entry = const char* (*)(const Launch*, const Problem*);

// A GPU back end keeps a clamp flag on each device. This waits for the stream, and clears the flag.
struct ClampFlagQuery {
  int32_t* was_set;
};

// What an Explainer needs in order to stand for a launch's device.
struct DeviceQuery {
  struct Answer {
    char architecture[32];  // Such as "gfx942" or "sm_90".
    int32_t units;
  }* answer;
};

// A name for each kind of op's kernels. Two back ends that give the same name run the same code.
struct KernelSets {
  const char *gemm, *quantize, *tbe, *bucketize;
};

// What a back end knows of a layer when it picks the weight's layout.
struct WeightUse {
  const void* target;  // Backend::target.
  Dtype element;
  int64_t k;
  bool has_fp8_rows;  // The input is FP8 too, and no scale varies along K.
  bool is_mixed;      // It is W of a mixed-input GEMM.
};

struct Backend {
  const void* target;       // The back end's own state for the instruction set or architecture.
  const char* target_name;  // Such as "avx512".
  const char* variant;      // Such as "avx512-vnni", or the same name where there is only one.
  const char* variants;     // All that the library has, from worst to best, between spaces.
  KernelSets kernels;
  int32_t threaded;     // Zero if the library was built without a thread pool.
  Dtype fp8;            // The FP8 that the target multiplies fastest.
  const char* choices;  // Names of the kernels that a Launch may ask for, between spaces.
  const WeightLayout& (*layout_for)(const WeightUse&);  // That it multiplies fastest.
  bool (*fuses)(const Prologue&);
  Entry<CopyProblem> copy;
  Entry<PackProblem> pack;
  Entry<GemmProblem> gemm;
  Entry<MoeProblem> moe;
  Entry<QuantizeProblem> quantize;
  Entry<MicroscaleProblem> microscale;
  Entry<Int4Problem> quantize_int4;
  Entry<DequantizeProblem> dequantize;
  Entry<SiluMulProblem> silu_mul;
  Entry<TbeProblem> tbe;
  Entry<BucketizeProblem> bucketize;
  Entry<PermuteProblem> bucketized_permute;
  Entry<TopKSortProblem> top_k_sort;
  Entry<GatherProblem> gather;
  Entry<ScatterAddProblem> scatter_add;
  // Only a GPU has these three.
  Entry<ClampFlagQuery> take_clamp_flag = nullptr;
  Entry<DeviceQuery> describe_device = nullptr;
  Entry<DownloadProblem> download = nullptr;
  // Only a CPU has these two.
  Entry<AttentionInputsProblem> attention_inputs = nullptr;
  Entry<BlockOutputProblem> block_output = nullptr;
};

// The one exported symbol. It fills `backend` for the best usable target up to `limit`, where ""
// sets no limit, and returns null or the reason why it cannot. With `only_explains`, every launch
// must have an Explainer, and the machine need not have the target.
extern "C" __attribute__((visibility("default"))) const char* genai_ops_open(
    int32_t abi, const char* limit, Backend* backend, bool only_explains = false);

}  // namespace genai_ops
