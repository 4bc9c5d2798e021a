// The CK back end. A GEMM goes: outline, select, stage, cut into pieces, launch.
#include "gpu_ops/backend.h"

#include <vector>

#include "ck_ops/select.h"
#include "ck_ops/table.h"

namespace genai_ops::ck_ops {
namespace {

using gpu::Queue;

void launch(const Queue& queue, const Selection& selection, bool is_split,
            std::span<const SplitGemm> parts, Finish finish) {
  const Instance& instance = selection.instance;
  const auto launch_table = [&](const Piece& model, Table table) {
    instance.launch({model, table.entries, table.size, finish, queue.stream()});
  };
  if (is_split) {
    const Cutter cutter(parts[0], selection.form,
                        instance.family == Family::blockwise ? instance.tile.m : INT64_MAX);
    return launch_table(cutter.piece(cutter.gemm.whole, 0, 0), build_table(queue, cutter));
  }
  std::vector<Piece> pieces;
  for (const SplitGemm& part : parts) {
    const Cutter cutter(part, selection.form, INT64_MAX);
    for (int64_t row = 0; row < part.whole.m; row += cutter.rows) {
      for (int64_t column = 0; column < part.whole.n; column += cutter.columns) {
        pieces.push_back(cutter.piece(part.whole, row, column));
      }
    }
  }
  if (needs_table(instance.family)) return launch_table(pieces[0], build_table(queue, pieces));
  for (const Piece& piece : pieces) launch_table(piece, {});
}

void gemm(const Queue& queue, const GemmProblem& problem) {
  std::vector<SplitGemm> parts = gpu::parts_of(queue, problem);
  if (parts.empty()) return;
  if (problem.parallelism.split_k > 1)
    queue.warn("split_k is not used, since CK's kernels here do not split K");
  if (problem.parallelism.max_units)
    queue.warn("num_sms is not used, since CK's kernels take every compute unit");
  const Selection selection =
      select(instances(), gpu::kOwnFp8, gpu::outline_of(problem, parts), queue.choice());
  const float factor = gpu::stage_inputs(queue, problem, parts, selection.form);
  gpu::with_16_bit_results(queue, parts, factor, 2, [&](auto aimed, Finish finish) {
    launch(queue, selection, problem.split, aimed, finish);
  });
}

}  // namespace
}  // namespace genai_ops::ck_ops

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend) {
  return gpu::open<ck_ops::gemm>(abi, backend, ck_ops::instances());
}
