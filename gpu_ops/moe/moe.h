// A mixture of experts in six launches: sort the pairs, prepare their rows, multiply by the gate
// and `up`, activate and prepare again, multiply by `down`, and add up each token's results.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/moe.h"
#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

// The choices: the two tilings of our own GEMM, and chunks of as few tokens as there ever are.
inline constexpr const char *kMoeShort = "moe_short", *kMoeTall = "moe_tall",
                            *kMoeChunks = "moe_chunks";

inline constexpr int kMostProjections = 3;

// Where the sort has put a chunk's pairs. Each has a row, and an expert's rows are adjacent.
struct PairPlaces {
  int32_t* rows;     // For each pair; -1 if no expert here takes it.
  int32_t* experts;  // For each pair that has a row.
  Span* spans;       // For each expert.
};

struct SortWork {
  Routing routing;
  int32_t pairs;
  int64_t experts;
  PairPlaces places;
  int32_t* clamp_flag;
};

// One launch's GEMMs: that of the gate and that of `up`, or a single one. Their groups are the
// experts, and their M is the most rows that a chunk may have.
struct Stage {
  GemmProblem problem;
  std::vector<MixedGemm> parts;
};

// The GEMMs of a layer, planned once for all its chunks.
class ExpertGemms {
 public:
  virtual ~ExpertGemms() = default;
  // The launch that sorts also writes the tables in which the GEMMs find their groups.
  virtual void sort(const SortWork& work) const = 0;
  virtual void multiply(size_t stage) const = 0;
};

// Gives null unless a library's tiles read all the operands in place.
using PlanOnTiles = std::unique_ptr<ExpertGemms> (*)(const Queue&, std::span<const Stage>);

// `Gemms` has add(a stage), which says whether it takes that.
template <class Gemms>
std::unique_ptr<ExpertGemms> plan_each_stage(const Queue& queue, std::span<const Stage> stages) {
  auto gemms = std::make_unique<Gemms>(queue);
  for (const Stage& stage : stages) {
    if (!gemms->add(stage)) return nullptr;
  }
  return gemms;
}

// On our own kernel, which takes any weight. X must be bf16, which holds the values of codes too.
std::unique_ptr<ExpertGemms> plan_own_gemms(const Queue& queue, std::span<const Stage> stages,
                                            bool is_tall);

void moe(const Queue& queue, const MoeProblem& problem, PlanOnTiles plan_on_tiles);

}  // namespace genai_ops::gpu
