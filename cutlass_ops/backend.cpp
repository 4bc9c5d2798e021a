// The CUTLASS back end. For a GEMM it selects a kernel, stages the inputs, and launches.
#include "gpu_ops/backend.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "cutlass_ops/device.h"
#include "cutlass_ops/hopper/gemm.h"
#include "cutlass_ops/hopper/table.h"
#include "gpu_ops/gemm/select.h"

namespace genai_ops::cutlass_ops {
namespace {

using gpu::Queue;

Device device_of(const Queue& queue) {
  const Explainer* const explainer = queue.explainer();
  if (!explainer) return {capability_of(queue.device()), queue.machine().units};
  const int32_t capability = std::atoi(explainer->architecture + std::strlen("sm_"));
  return {capability, explainer->units ? explainer->units : usual_machine(capability).units};
}

// Why every such GEMM is slower on this GPU than it could be, or null.
const char* why_slow(int32_t capability, const Selection& selection, int64_t m) {
  if (capability > kHopper) return "there are no kernels for GPUs newer than Hopper";
  const bool widens = selection.form.x_dtype == Dtype::e4m3fn && !has_adas_fp8();
  if (capability == kAda && widens && m > kDecoding.m()) {
    return "this GPU's FP8 instruction needs a build for sm_89, with nvcc 12.4 or later";
  }
  return nullptr;
}

// Each device is told once in a process. `explain` always tells.
bool is_yet_to_be_told(const Queue& queue) {
  static std::atomic<bool> told[256];
  return queue.explainer() || !told[uint8_t(queue.device())].exchange(true);
}

bool tiled_mixed_gemm(const Queue& queue, const GemmProblem& problem) {
  const GroupedGemm parts[] = {{problem, problem.groups[0]}};
  const gpu::GemmShape shape = gpu::shape_of(problem, parts);
  const Device device = device_of(queue);
  const Coding& coding = problem.mixed->w;
  const Selection selection =
      select_mixed(instances(), device, shape, coding.block.value, queue.choice());
  if (selection.instance) hopper_gemm(queue, selection, shape, parts, 1, device.units, coding);
  return selection.instance;
}

void gemm(const Queue& queue, const GemmProblem& problem) {
  if (problem.mixed) return gpu::mixed_gemm(queue, problem, {gemm, tiled_mixed_gemm});
  std::vector<GroupedGemm> parts = gpu::parts_of(queue, problem);
  if (parts.empty()) return;
  Device device = device_of(queue);
  const int32_t limit = problem.parallelism.max_units;
  const bool is_limited = limit && limit < device.units;
  if (is_limited) device.units = limit;
  const gpu::GemmShape shape = gpu::shape_of(problem, parts);
  const Selection selection =
      select(instances(), device, shape, problem.parallelism.split_k, queue.choice());
  if (shape.n * shape.most_k >= kCostlyCopy) {
    const char* const of_the_gpu = why_slow(device.capability, selection, shape.m);
    const char* const reason =
        of_the_gpu && is_yet_to_be_told(queue) ? of_the_gpu : selection.why_slow;
    if (reason) queue.warn(std::string("this takes a slower kernel, since ") + reason);
  }

  const float factor = gpu::stage_inputs(queue, problem, parts, selection.form);
  if (selection.instance) return hopper_gemm(queue, selection, shape, parts, factor, device.units);
  for (const GroupedGemm& part : parts) {
    portable_gemm(queue, *selection.portable, part, factor, selection.slices, is_limited * limit);
  }
}

class ExpertTiles : public gpu::ExpertGemms {
 public:
  explicit ExpertTiles(const Queue& queue) : queue_(queue) {}

  // Says whether one of Hopper's tiles takes the stage.
  bool add(const gpu::Stage& stage) {
    const std::vector<GroupedGemm> parts(stage.parts.begin(), stage.parts.end());
    const gpu::GemmShape shape = gpu::shape_of(stage.problem, parts);
    const Device device = device_of(queue_);
    const Selection selection = select(instances(), device, shape, 1, queue_.choice());
    for (const GroupedGemm& part : parts) {
      if (!selection.instance || !gpu::needs_no_staging(stage.problem, part, selection.form))
        return false;
    }
    const float factor = gpu::factor_for(stage.problem, parts[0], selection.form);
    launches_.push_back(plan_hopper_gemm(queue_, selection, shape, parts[0], factor, device.units));
    for (const TableJob& job : allocate_table(queue_, parts, launches_.back().work))
      jobs_.push_back(job);
    return true;
  }

  void sort(const gpu::SortWork& work) const override {
    sort_and_write_tables(queue_, work, jobs_);
  }
  void multiply(size_t stage) const override { launches_[stage].run(queue_); }

 private:
  const Queue& queue_;
  std::vector<TableJob> jobs_;
  std::vector<HopperLaunch> launches_;
};

}  // namespace
}  // namespace genai_ops::cutlass_ops

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend,
                                      bool only_explains) {
  using namespace cutlass_ops;
  std::vector<std::string> portable{kPortable};
  for (const PortableRow& row : kPortableRows) portable.push_back(row.choice);
  return gpu::open<cutlass_ops::gemm, gpu::plan_each_stage<ExpertTiles>>(
      abi, backend, only_explains, gpu::choices(portable, instances()));
}
