// The CUTLASS back end. A GEMM goes: outline, select, stage, launch.
#include "gpu_ops/backend.h"

#include <utility>
#include <vector>

#include "cutlass_ops/device.h"
#include "cutlass_ops/select.h"
#include "cutlass_ops/table.h"
#include "gpu_ops/gemm/portable.h"

namespace genai_ops::cutlass_ops {
namespace {

using gpu::Queue;
static_assert(kScaleBlock == kGroupwiseSide);

void launch(const Queue& queue, int32_t multiprocessors, const Instance& instance, bool is_split,
            std::span<const SplitGemm> parts, gpu::Finish finish) {
  const bool swap = instance.tile.swap;
  std::vector<Piece> pieces;
  for (const SplitGemm& part : parts) pieces.push_back(piece_of(part, part.whole, swap));
  const Table table = !needs_table(instance.family) ? Table{}
                      : is_split                    ? build_table(queue, parts[0], swap)
                                                    : build_table(queue, pieces);
  instance.launch({pieces[0], table, finish, queue.device(), multiprocessors, queue.stream(),
                   [&](int64_t bytes) { return queue.allocate(bytes); }});
}

void gemm(const Queue& queue, const GemmProblem& problem) {
  std::vector<SplitGemm> parts = gpu::parts_of(queue, problem);
  if (parts.empty()) return;
  const Device device = device_numbered(queue.device());
  Parallelism parallelism = problem.parallelism;
  if (parallelism.max_units >= device.multiprocessors) parallelism.max_units = 0;
  const gpu::Outline outline = gpu::outline_of(problem, parts);
  const Selection selection = select(instances(), device, outline, queue.choice());
  if (selection.handicap && outline.n * outline.most_k >= kCostlyCopy) {
    queue.warn(std::string("this takes a slower kernel, since ") + selection.handicap);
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
  std::vector<SplitGemm> heads;
  for (SplitGemm part : parts) {
    const int64_t head = part.whole.n - part.whole.n % 8;
    if (head < part.whole.n) gpu::launch_portable(queue, part, factor, parallelism, head);
    part.whole.n = head;
    if (head) heads.push_back(part);
  }
  if (heads.empty()) return;
  gpu::with_16_bit_results(queue, heads, factor, 16, [&](auto aimed, gpu::Finish finish) {
    launch(queue, multiprocessors, *selection.instance, problem.split, aimed, finish);
  });
}

}  // namespace
}  // namespace genai_ops::cutlass_ops

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend) {
  return gpu::open<cutlass_ops::gemm>(abi, backend, cutlass_ops::instances(),
                                      cutlass_ops::kPortable);
}
