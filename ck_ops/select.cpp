#include "ck_ops/select.h"

#include <stdexcept>

#include "gpu_ops/gemm/rows.h"

namespace genai_ops::ck_ops {
namespace {

bool can_run(const Instance& instance, const Outline& p) {
  const Tile& tile = instance.tile;
  const bool preshuffled = instance.family == Family::preshuffled;
  if (preshuffled && p.n % tile.n) return false;
  if (!tile.any_k && p.common_k % tile.k) return false;
  // These pipelines load two steps of K ahead, and CK builds no kernel for fewer than three.
  if ((preshuffled || tile.pipeline == Pipeline::intrawave_v3) && p.least_k <= 2 * tile.k) {
    return false;
  }
  return p.widest_store % tile.store == 0;
}

const Instance* best_of(std::span<const Instance> instances, Family family, const Outline& p,
                        const char* choice) {
  return gpu::best_row(instances, p, choice, [&](const Instance& row) {
    return row.family == family && can_run(row, p);
  });
}

}  // namespace

Selection select(std::span<const Instance> instances, Dtype own_fp8, const Outline& given,
                 const char* choice) {
  // Rows this long are cut into pieces of any width.
  const bool vast = given.most_k > gpu::kWidestRow / int64_t{sizeof(float)};
  Outline p = given;
  if (vast) p.widest_store = 1;
  const auto in = [&](Family family, gpu::Form form) -> Selection {
    const Instance* const instance = best_of(instances, family, p, choice);
    if (!instance) throw std::logic_error("the tile table has no row for this problem");
    return {*instance, form};
  };
  // Every e4m3fn code is an e4m3fnuz one, halved. Any other change of format must widen.
  const auto can_be_own = [&](Dtype dtype) { return dtype == own_fp8 || dtype == Dtype::e4m3fn; };
  const bool own = can_be_own(p.x_dtype) && can_be_own(p.w_dtype);

  if (p.blocks.depth) {
    if (!own || !gpu::has_whole_blocks(p) || vast) {
      return in(Family::f32_grouped, {Dtype::f32, Dtype::f32, {}, false});
    }
    return in(Family::blockwise, {own_fp8, own_fp8, gpu::kGroupwiseBlocks, false});
  }
  if (p.x_dtype == Dtype::i8) return in(Family::int8, {Dtype::i8, Dtype::i8, {}, false});
  if (p.x_dtype == Dtype::bf16 && can_be_own(p.w_dtype)) {
    return in(Family::weight_only, {Dtype::bf16, own_fp8, {}, false});
  }
  if (!own) {
    return in(p.grouped ? Family::bf16_grouped : Family::bf16,
              {Dtype::bf16, Dtype::bf16, {}, false});
  }
  if (p.w_layout == WeightLayout::preshuffled && p.w_dtype == own_fp8 && !vast) {
    if (const Instance* instance = best_of(instances, Family::preshuffled, p, choice)) {
      return {*instance, {own_fp8, own_fp8, {}, true}};
    }
  }
  return in(p.grouped ? Family::rowwise_grouped : Family::rowwise, {own_fp8, own_fp8, {}, false});
}

}  // namespace genai_ops::ck_ops
