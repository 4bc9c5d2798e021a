// Quantizes to MXFP4, MXFP8 and NVFP4.
#include <cstring>

#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {

void microscale(const Kernels& kernels, const MicroscaleProblem& p, int threads) {
  if (p.scale.bytes) std::memset(const_cast<uint8_t*>(p.scale.data), 0, p.scale.bytes);
  if (p.k == 0) return;
  GroupPlace group{0, {0, p.group_count ? 0 : p.rows}, 0};
  for (; group.index < std::max<int64_t>(p.group_count, 1); ++group.index) {
    if (p.group_count) {
      group.padded_start += round_up(group.span.size, kSwizzleRows);
      group.span = clamped_span(p.group_sizes, false, group.index,
                                group.span.start + group.span.size, p.rows);
    }
    parallel_for(
        group.span.size, threads_for(8.0 * group.span.size * p.k, threads), [&](int64_t i) {
          kernels.quantize.microscale[p.x_dtype](p, microscale_row(p, group.span.start + i, group));
        });
  }
  for (int64_t row = group.span.start + group.span.size; row < p.rows; ++row) {
    std::memset(p.q.row(row), 0, bytes_of(p.element, p.k));
  }
}

}  // namespace genai_ops::cpu
