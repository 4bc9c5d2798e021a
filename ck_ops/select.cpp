#include "ck_ops/select.h"

#include <stdexcept>

#include "ck_ops/skinny.h"
#include "gpu_ops/gemm/select.h"

namespace genai_ops::ck_ops {
namespace {

// Rows up to this deep fit CK's 32-bit offsets in any tile. Only dense tiles take fewer of them.
constexpr int64_t kDeepest = gpu::kWidestRow / sizeof(float);

// Only the masks of a dense tile let its slices differ in their count of steps.
bool takes_any_slices(const Instance& row) {
  return row.tile.any_k && row.family != Family::blockwise;
}

// The K of each of `slices`, or 0 if the row has no kernel for that many.
int64_t slice_k_of(const Instance& row, const GemmShape& p, int64_t slices) {
  const Tile& tile = row.tile;
  if (!tile.any_k && p.common_k % tile.k) return 0;
  const int64_t steps = ceil_div(p.most_k, tile.k);
  if (takes_any_slices(row)) {
    const int64_t whole_steps = ceil_div(steps, slices) * tile.k;
    if (ceil_div(p.most_k, whole_steps) == slices) return whole_steps;
    return round_up(ceil_div(p.most_k, slices), gpu::kStagedDepth);
  }
  // The groups of a list may differ in K, and each must then take an even count of steps.
  if (tile.version() == 2 && p.least_k != p.most_k && p.common_k % (2 * tile.k)) return 0;
  if (steps % slices || (slices > 1 && p.least_k != p.most_k)) return 0;
  const int kernel = kernel_steps(row.family, tile, steps / slices);
  if (kernel != kernel_steps(row.family, tile, ceil_div(p.least_k, tile.k) / slices)) return 0;
  return kernel ? steps / slices * tile.k : 0;
}

int64_t steps_of(const Instance& row, const GemmShape& p, int64_t slices) {
  const int64_t k = slice_k_of(row, p, slices);
  return k ? steps_over(row.family, row.tile, k) : 0;
}

// The most weight rows in a block that still leave two blocks for each compute unit.
Selection skinny(Family family, const GemmShape& p, const gpu::InputForm& form, int64_t slices,
                 const gpu::Machine& machine) {
  Tile tile = skinny_tile(form.w_dtype);
  while (tile.n > kSkinnyRows && gpu::tile_count(p, tile) < 2 * machine.units) tile.n /= 2;
  const int64_t unit = form.blocks.depth ? form.blocks.depth : gpu::kStagedDepth;
  return {{kSkinny, family, tile, launch_skinny}, form, round_up(ceil_div(p.most_k, slices), unit)};
}

Selection with_slices(const Instance& row, const GemmShape& p, const gpu::InputForm& form,
                      int64_t split_k, const gpu::Machine& machine, const gpu::Choice& choice) {
  int64_t slices = split_k;
  if (split_k == 1 && row.name == choice.name) {
    for (slices = choice.slices; !slice_k_of(row, p, slices);) --slices;
  } else if (split_k == 1) {
    slices = gpu::best_slices(p, form, row.tile, machine,
                              [&](int64_t count) { return steps_of(row, p, count); });
  }
  return {row, form, slice_k_of(row, p, slices)};
}

// The kernels count in 32 bits, and take each scale from an aligned word.
bool can_read(const BlockScales& scales, int64_t rows, int64_t blocks) {
  if (!scales.data) return true;
  const int64_t address = reinterpret_cast<intptr_t>(scales.data) | scales.step;
  return address % size_of(scales.dtype) == 0 && scales.down(rows) + scales.along(blocks) < 1 << 30;
}

}  // namespace

std::optional<Selection> select_mixed(std::span<const Instance> instances, const GemmShape& p,
                                      const MixedInputs& inputs, const gpu::Machine& machine,
                                      std::string_view choice_text) {
  // A tile decodes W anew for each band of X. From here on, widening it once should cost less.
  constexpr int64_t kMostInt4Rows = 1024;
  const bool is_mx = p.x_dtype == Dtype::e2m1 && p.w_dtype == Dtype::e2m1 &&
                     inputs.w.scale.dtype == Dtype::e8m0 && inputs.w.block.value == 32;
  const int64_t blocks = p.most_k / inputs.w.block.value;
  if (!(is_mx || p.w_dtype == Dtype::i4) || p.most_k > kDeepest ||
      !can_read(inputs.x.scale, p.m, blocks) || !can_read(inputs.w.scale, p.n, blocks) ||
      !can_read(inputs.w.zero, p.n, blocks)) {
    return std::nullopt;
  }
  const gpu::InputForm form{p.x_dtype, p.w_dtype, {}, false, true};
  const gpu::Choice choice(choice_text);
  const Instance* const row =
      gpu::best_row(instances, p, form, machine, choice.name, [&](const Instance& each) {
        return each.family == (is_mx ? Family::mxfp4 : Family::int4) ? steps_of(each, p, 1) : 0;
      });
  if (!row || (!is_mx && p.m > kMostInt4Rows && row->name != choice.name)) return std::nullopt;
  return with_slices(*row, p, form, 1, machine, choice);
}

Selection select(std::span<const Instance> instances, const GemmShape& p, int64_t split_k,
                 const gpu::Machine& machine, std::string_view choice_text) {
  // Every e4m3fn code is an e4m3fnuz one, halved. Any other change of format must widen.
  constexpr Dtype kFp8 = gpu::kOwnFp8, kBf16 = Dtype::bf16;
  const auto can_be_own = [](Dtype dtype) { return dtype == kFp8 || dtype == Dtype::e4m3fn; };
  const bool own = can_be_own(p.x_dtype) && can_be_own(p.w_dtype), is_deep = p.most_k > kDeepest;
  const bool by_block = p.blocks.depth, is_int8 = p.x_dtype == Dtype::i8;
  const bool is_f16 = p.x_dtype == Dtype::f16, by_row = !by_block && !is_int8 && !is_f16;
  const bool preshuffled = is_preshuffled(p.w_layout) && p.w_dtype == kFp8;

  // Best first. A family whose rows the pin excludes leaves its problems to a later one.
  const struct {
    bool suits;
    Family family;
    Dtype x_dtype, w_dtype;
  } candidates[] = {
      {by_block && own && gpu::has_whole_blocks(p) && !is_deep, Family::blockwise, kFp8, kFp8},
      {by_block || is_f16, Family::f32, Dtype::f32, Dtype::f32},
      {is_int8, Family::int8, Dtype::i8, Dtype::i8},
      {by_row && p.x_dtype == kBf16 && can_be_own(p.w_dtype), Family::weight_only, kBf16, kFp8},
      {by_row && own && preshuffled && !is_deep, Family::preshuffled, kFp8, kFp8},
      {by_row && own, Family::rowwise, kFp8, kFp8},
      {by_row, Family::bf16, kBf16, kBf16},
  };
  const gpu::Choice choice(choice_text);
  for (const auto& [suits, family, x_dtype, w_dtype] : candidates) {
    if (!suits) continue;
    const gpu::InputForm form{x_dtype, w_dtype,
                              family == Family::blockwise ? gpu::kGroupwiseBlocks : ScaleBlocks{},
                              family == Family::preshuffled, true};
    const Instance* const row =
        gpu::best_row(instances, p, form, machine, choice.name, [&](const Instance& each) {
          return each.family == family ? steps_of(each, p, split_k) : 0;
        });
    const bool is_chosen = row && row->name == choice.name;
    const bool has_few_rows = p.m <= kSkinnyRows && !p.grouped && !is_chosen;
    if (family != Family::f32 && (choice.name == kSkinny || has_few_rows)) {
      const int64_t slices = split_k == 1 && choice.name == kSkinny ? choice.slices : split_k;
      return skinny(family, p, form, slices, machine);
    }
    if (row) return with_slices(*row, p, form, split_k, machine, choice);
  }
  throw std::logic_error("the tile table has no row for this problem");
}

Selection select_unsplit(std::span<const Instance> instances, const GemmShape& p,
                         const gpu::Machine& machine, std::string_view choice) {
  Selection selection = select(instances, p, 1, machine, choice);
  const bool is_skinny = selection.instance.launch == launch_skinny;
  selection.slice_k =
      is_skinny ? round_up(p.most_k, kGroupwiseSide) : slice_k_of(selection.instance, p, 1);
  return selection;
}

bool prefers_preshuffled(std::span<const Instance> instances, int64_t k) {
  // Below this, the largest tiles have no kernel.
  constexpr int64_t kShallowest = 512;
  GemmShape p{};
  p.least_k = p.most_k = p.common_k = k;
  return k >= kShallowest && k <= kDeepest &&
         std::ranges::any_of(instances, [&](const Instance& row) {
           return row.family == Family::preshuffled && slice_k_of(row, p, 1);
         });
}

}  // namespace genai_ops::ck_ops
