#include "cpu_ops/gemm/groups.h"

namespace genai_ops::cpu {
namespace {

// An operand that is absent or empty stays null.
template <class Byte>
void advance(Byte*& data, int64_t bytes) {
  if (data) data += bytes;
}

GemmGroup stepped(GemmGroup group, const Split& split, int64_t index) {
  advance(group.x.data, index * split.x_step);
  advance(group.w.data, index * split.w_step);
  advance(group.y.data, index * split.y_step);
  advance(group.x_scale.data, index * split.x_scale_step);
  advance(group.w_scale.data, index * split.w_scale_step);
  advance(group.bias, index * split.bias_step);
  return group;
}

// The part [start, start + size) of whichever size is cut.
GemmGroup part(GemmGroup group, const GemmProblem& problem, int64_t start, int64_t size) {
  const Cut cut = problem.split->cut;
  if (cut == Cut::columns) {
    group.n = size;
    advance(group.w.data, start * group.w.row_bytes);
    advance(group.w_scale.data, start * group.w_scale.row_bytes);
    advance(group.y.data, start * size_of(problem.y_dtype));
  } else if (cut == Cut::depth) {
    group.k = size;
    advance(group.x.data, start * size_of(problem.x_dtype));
    advance(group.w.data, start * size_of(problem.w_dtype));
  } else {
    group.m = size;
    advance(group.x.data, start * group.x.row_bytes);
    advance(group.y.data, start * group.y.row_bytes);
    advance(group.x_scale.data, start * problem.blocks.along(group.k) * group.x_scale.row_bytes);
    group.x_scale.depth_bytes = size * group.x_scale.row_bytes;
  }
  return group;
}

GemmGroup zeros_from(const GemmGroup& group, int64_t row) {
  return {group.m - row, group.n, 0, {}, {}, {group.y.row(row), group.y.row_bytes}, {}, {},
          nullptr};
}

}  // namespace

std::vector<GemmGroup> list_groups(const GemmProblem& problem) {
  std::vector<GemmGroup> groups;
  const auto add = [&](GemmGroup group) {
    if (group.k == 0) group.x_scale = group.w_scale = {};
    if (group.m > 0 && group.n > 0) groups.push_back(group);
  };
  if (!problem.split) {
    for (int64_t i = 0; i < problem.group_count; ++i) add(problem.groups[i]);
    return groups;
  }
  const Split& split = *problem.split;
  const GemmGroup& whole = problem.groups[0];
  const int64_t total = split.cut == Cut::columns ? whole.n
                        : split.cut == Cut::depth ? whole.k
                                                  : whole.m;
  int64_t start = 0;
  for (int64_t i = 0; i < split.count; ++i) {
    const GemmGroup group = stepped(whole, split, i);
    if (split.cut == Cut::none) {
      add(group);
      continue;
    }
    const int64_t size = split.cumulative ? split.sizes.clamped(i, start, total) - start
                                          : split.sizes.clamped(i, 0, total - start);
    add(part(group, problem, start, size));
    if (split.cut != Cut::padded_rows) {
      start += size;
    } else if (split.zero_rest) {
      add(zeros_from(group, size));
    }
  }
  if (split.cut == Cut::rows && split.zero_rest) add(zeros_from(whole, start));
  return groups;
}

}  // namespace genai_ops::cpu
