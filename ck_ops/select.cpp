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
  // Every e4m3fn code is an e4m3fnuz one, halved. Any other change of format must widen.
  const auto can_be_own = [&](Dtype dtype) { return dtype == own_fp8 || dtype == Dtype::e4m3fn; };
  const bool own = can_be_own(p.x_dtype) && can_be_own(p.w_dtype);
  const bool by_block = p.blocks.depth, is_int8 = p.x_dtype == Dtype::i8;
  const bool is_f16 = p.x_dtype == Dtype::f16, by_row = !by_block && !is_int8 && !is_f16;
  const bool preshuffled = p.w_layout == WeightLayout::preshuffled && p.w_dtype == own_fp8;
  const gpu::Form fp8{own_fp8, own_fp8, {}, false}, bf16{Dtype::bf16, Dtype::bf16, {}, false};

  // Best first. A family whose rows the pin excludes leaves its problems to a later one.
  const struct {
    bool suits;
    Family family;
    gpu::Form form;
  } ways[] = {
      {by_block && own && gpu::has_whole_blocks(p) && !vast,
       Family::blockwise,
       {own_fp8, own_fp8, gpu::kGroupwiseBlocks, false}},
      {by_block || is_f16, Family::f32_grouped, {Dtype::f32, Dtype::f32, {}, false}},
      {is_int8, Family::int8, {Dtype::i8, Dtype::i8, {}, false}},
      {by_row && p.x_dtype == Dtype::bf16 && can_be_own(p.w_dtype),
       Family::weight_only,
       {Dtype::bf16, own_fp8, {}, false}},
      {by_row && own && preshuffled && !vast, Family::preshuffled, {own_fp8, own_fp8, {}, true}},
      {by_row && own && !p.grouped, Family::rowwise, fp8},
      {by_row && own, Family::rowwise_grouped, fp8},
      {by_row && !p.grouped, Family::bf16, bf16},
      {by_row, Family::bf16_grouped, bf16},
  };
  for (const auto& [suits, family, form] : ways) {
    if (const Instance* instance = suits ? best_of(instances, family, p, choice) : nullptr) {
      return {*instance, form};
    }
  }
  throw std::logic_error("the tile table has no row for this problem");
}

}  // namespace genai_ops::ck_ops
