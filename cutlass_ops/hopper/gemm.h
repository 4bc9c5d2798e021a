#pragma once

#include <span>

#include "cutlass_ops/select.h"

namespace genai_ops::cutlass_ops {

struct HopperLaunch {
  void run(const gpu::Queue& queue) const;

  Work work;
  Step step;
  const Instance* instance;
  int64_t blocks;
};

// As hopper_gemm would run it. For groups, the Work still lacks its table.
HopperLaunch plan_hopper_gemm(const gpu::Queue& queue, const Selection& selection,
                              const gpu::GemmShape& shape, const GroupedGemm& first, float factor,
                              int64_t units);

// Runs a staged GEMM on the selection's instance, on at most `units` multiprocessors.
void hopper_gemm(const gpu::Queue& queue, const Selection& selection, const gpu::GemmShape& shape,
                 std::span<const GroupedGemm> parts, float factor, int64_t units,
                 const Coding& w_coding = {});

}  // namespace genai_ops::cutlass_ops
