// The CUTLASS back end. For a GEMM it selects a tile, stages the inputs, and launches.
#include "gpu_ops/backend.h"

#include <cstdlib>
#include <utility>
#include <vector>

#include "cutlass_ops/device.h"
#include "cutlass_ops/select.h"
#include "cutlass_ops/table.h"
#include "gpu_ops/gemm/portable.h"
#include "gpu_ops/gemm/select.h"

namespace genai_ops::cutlass_ops {
namespace {

using gpu::Queue;
static_assert(kScaleBlock == kGroupwiseSide);

Device device_of(const Queue& queue) {
  if (!queue.explainer()) return device_numbered(queue.device());
  const int capability = std::atoi(queue.explainer()->architecture + std::strlen("sm_"));
  return {capability / 10, capability % 10, queue.machine().units};
}

void launch(const Queue& queue, int32_t multiprocessors, const Instance& instance,
            const gpu::GemmShape& shape, bool has_grouping, std::span<const GroupedGemm> parts,
            gpu::EpilogueArgs epilogue, F32Results f32_results) {
  const bool swap = instance.tile.swap;
  std::vector<GemmArgs> gemms;
  for (const GroupedGemm& part : parts) gemms.push_back(args_of(part, part.whole, swap));
  const Table table = !needs_table(instance.family) ? Table{}
                      : has_grouping                ? build_table(queue, parts[0], swap)
                                                    : build_table(queue, gemms);
  const Tile& tile = instance.tile;
  if (queue.explains({instance.name, tile.m, tile.n, tile.k, gpu::tile_count(shape, tile)})) return;
  instance.launch({gemms[0], table, epilogue, f32_results, queue.device(), multiprocessors,
                   queue.stream(), [&](int64_t bytes) { return queue.allocate(bytes); }});
}

void gemm(const Queue& queue, const GemmProblem& problem) {
  std::vector<GroupedGemm> parts = gpu::parts_of(queue, problem);
  if (parts.empty()) return;
  const Device device = device_of(queue);
  Parallelism parallelism = problem.parallelism;
  if (parallelism.max_units >= device.multiprocessors) parallelism.max_units = 0;
  gpu::GemmShape shape = gpu::shape_of(problem, parts);
  const Selection selection = select(instances(), device, shape, queue.choice());
  if (selection.why_slow && shape.n * shape.most_k >= kCostlyCopy) {
    queue.warn(std::string("this takes a slower kernel, since ") + selection.why_slow);
  }
  if (!selection.instance) return gpu::portable_gemm(queue, problem, parts, parallelism);
  if (std::exchange(parallelism.split_k, 1) > 1) {
    queue.warn("split_k is not used, since CUTLASS's kernel for over 16 rows does not split K");
  }
  // Its grouped kernels are persistent, with one block on each multiprocessor, in whole clusters.
  const int32_t cluster = selection.instance->tile.cluster_m * selection.instance->tile.cluster_n;
  const int32_t multiprocessors = parallelism.max_units
                                      ? std::max(parallelism.max_units / cluster, 1) * cluster
                                      : device.multiprocessors;

  const float factor = gpu::stage_inputs(queue, problem, parts, selection.form);
  // TMA stores 16 bytes at a time. The portable kernel takes the few columns that are left over.
  std::vector<GroupedGemm> heads;
  for (GroupedGemm part : parts) {
    const int64_t head = part.whole.n - part.whole.n % 8;
    if (head < part.whole.n) gpu::launch_portable(queue, part, factor, parallelism, head);
    part.whole.n = head;
    if (head) heads.push_back(part);
  }
  if (heads.empty()) return;
  shape.n = std::max<int64_t>(shape.n - shape.n % 8, 1);
  const gpu::EpilogueArgs epilogue = gpu::epilogue_of(heads[0], factor);
  F32Results f32_results{};
  if (GroupedGemm& only = heads[0]; only.y_dtype == Dtype::f32) {
    f32_results = {reinterpret_cast<float*>(only.whole.y.data),
                   only.whole.y.row_bytes / size_of(Dtype::f32)};
    only.y_dtype = Dtype::bf16;
    only = gpu::with_staged_results(queue, only);
  }
  gpu::with_aligned_results(queue, heads, 16, [&](auto aligned) {
    launch(queue, multiprocessors, *selection.instance, shape, problem.grouping, aligned, epilogue,
           f32_results);
  });
}

}  // namespace
}  // namespace genai_ops::cutlass_ops

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend,
                                      bool only_explains) {
  std::vector<std::string> kernels;
  for (const auto& instance : cutlass_ops::instances()) kernels.push_back(instance.name);
  if (!kernels.empty()) kernels.push_back(cutlass_ops::kPortable);
  return gpu::open<cutlass_ops::gemm>(abi, backend, only_explains, kernels);
}
