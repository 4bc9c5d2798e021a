// The CK back end. A GEMM goes: outline, select, stage, cut into pieces, launch.
#include "gpu_ops/backend.h"

#include <numeric>
#include <vector>

#include "ck_ops/select.h"
#include "ck_ops/table.h"

namespace genai_ops::ck_ops {
namespace {

using gpu::Queue;

// A group of a list, or the whole of a split.
struct Part {
  SplitGemm gemm;
  gpu::StagedResults results;
};

// Those that have something to multiply. The others' results are written here.
std::vector<Part> parts_of(const Queue& queue, const GemmProblem& problem) {
  std::vector<Part> parts;
  for (const GemmGroup& group : std::span(problem.groups, problem.group_count)) {
    if (group.m == 0 || group.n == 0) continue;
    const SplitGemm gemm(problem, group);
    gpu::fill_idle_results(queue, gemm);
    if (group.k == 0 || gemm.split.count == 0) continue;
    parts.push_back({gpu::with_quantized_x(queue, problem, gemm), {queue, gemm}});
  }
  return parts;
}

Outline outline_of(const GemmProblem& problem, std::span<const Part> parts) {
  const SplitGemm& first = parts[0].gemm;
  Outline outline{first.x_dtype,
                  first.w_dtype,
                  problem.w_layout,
                  first.blocks,
                  problem.split || parts.size() > 1,
                  int64_t(parts.size()) * first.split.count,
                  0,
                  0,
                  INT64_MAX,
                  0,
                  0,
                  8};
  for (const auto& [gemm, results] : parts) {
    const Split& split = gemm.split;
    outline.m += gemm.whole.m * (split.cut == Cut::rows ? 1 : split.count);
    outline.n += gemm.whole.n * (split.cut == Cut::columns ? 1 : split.count);
    const int64_t k = split.cut == Cut::depth ? 1 : gemm.whole.k;
    outline.least_k = std::min(outline.least_k, k),
    outline.common_k = std::gcd(outline.common_k, k);
    outline.most_k = std::max(outline.most_k, gemm.whole.k);
    outline.widest_store = std::min(outline.widest_store, results.widest_store());
  }
  outline.m = ceil_div(outline.m, outline.groups), outline.n = ceil_div(outline.n, outline.groups);
  return outline;
}

void launch(const Queue& queue, const GemmProblem& problem, const Selection& selection,
            std::span<const Part> parts, Finish finish) {
  const auto& [instance, form] = selection;
  const auto cutter_of = [&](const Part& part, int64_t most_rows) {
    return Cutter(part.results.aimed(part.gemm, finish.output == Output::f32_low), form, most_rows);
  };
  const auto launch_table = [&](const Piece& model, Table table) {
    instance.launch({model, table.entries, table.size, finish, queue.stream()});
  };
  if (problem.split) {
    const Cutter cutter =
        cutter_of(parts[0], instance.family == Family::blockwise ? instance.tile.m : INT64_MAX);
    return launch_table(cutter.piece(cutter.gemm.whole, 0, 0), build_table(queue, cutter));
  }
  std::vector<Piece> pieces;
  for (const Part& part : parts) {
    const Cutter cutter = cutter_of(part, INT64_MAX);
    const GemmGroup& whole = cutter.gemm.whole;
    for (int64_t row = 0; row < whole.m; row += cutter.rows) {
      for (int64_t column = 0; column < whole.n; column += cutter.columns) {
        pieces.push_back(cutter.piece(whole, row, column));
      }
    }
  }
  if (needs_table(instance.family)) return launch_table(pieces[0], build_table(queue, pieces));
  for (const Piece& piece : pieces) launch_table(piece, {});
}

void gemm(const Queue& queue, const GemmProblem& problem) {
  std::vector<Part> parts = parts_of(queue, problem);
  if (parts.empty()) return;
  const Selection selection =
      select(instances(), gpu::kOwnFp8, outline_of(problem, parts), queue.choice());
  const float factor = gpu::factor_for(problem, parts[0].gemm, selection.form);
  for (Part& part : parts) {
    part.gemm = gpu::with_staged_inputs(queue, problem, part.gemm, selection.form);
  }
  const auto launch_for = [&](Output output) {
    const GemmGroup& first = parts[0].gemm.whole;
    launch(queue, problem, selection, parts,
           {factor, !!first.x_scale.data, !!first.w_scale.data, !!first.bias, output});
  };
  if (problem.y_dtype == Dtype::f32) {
    launch_for(Output::f32_high);
    launch_for(Output::f32_low);
  } else {
    launch_for(problem.y_dtype == Dtype::f16 ? Output::f16 : Output::bf16);
  }
  for (const Part& part : parts) part.results.deliver(queue);
}

}  // namespace
}  // namespace genai_ops::ck_ops

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend) {
  return gpu::open<ck_ops::gemm>(abi, backend, ck_ops::instances());
}
