#include "cutlass_ops/select.h"

#include <array>

#include "gpu_ops/gemm/select.h"

namespace genai_ops::cutlass_ops {
namespace {

using gpu::GemmShape;

constexpr Dtype kFp8 = Dtype::e4m3fn;
// Up to here the portable kernel reads the weight once, and memory is all that counts.
constexpr int64_t kDecodingRows = kDecoding.m();

Family family_of(const GemmShape& p) {
  if (bit_width(p.w_dtype) == 4) return p.w_dtype == Dtype::i4 ? Family::int4 : Family::fp4;
  if (p.blocks.depth) return Family::blockwise;
  if (p.x_dtype == Dtype::i8) return Family::int8;
  if (p.w_dtype != kFp8) return Family::bf16;
  return p.x_dtype == kFp8 ? Family::rowwise : Family::weight_only;
}

const char* why_no_instance(const GemmShape& p) {
  if (p.x_dtype == Dtype::f16) return "the fast ones take bfloat16, and not float16";
  if (p.blocks.depth && (p.x_dtype != kFp8 || p.w_dtype != kFp8 || !gpu::has_whole_blocks(p))) {
    return "the fast ones take only float8_e4m3fn in blocks whose N and K are multiples of 128";
  }
  // They count rows, bytes of a row and tiles in 31 bits, and each group may add a band of tiles.
  constexpr double kSmallestTile = 16 * 64;
  const double results = (p.m + 64.0) * (p.n + 64.0) * p.groups;
  if (p.longest_side > 1 << 29 || results / kSmallestTile > 1 << 29) {
    return "the problem is too large for the fast ones";
  }
  return nullptr;
}

// The count of slices to use, or 0 to choose one.
int64_t slices_for(const GemmShape& p, int64_t split_k, const gpu::Choice* chosen) {
  if (p.grouped) return 1;
  return std::min(split_k > 1 ? split_k : chosen ? chosen->slices : 0, kMostSlices);
}

// A Tiling, as the selector takes it.
struct Candidate {
  struct {
    int m, n, k;
  } tile;
  const PortableRow* row;
};

Selection portable(Device device, const GemmShape& p, int64_t split_k, const gpu::Choice& choice) {
  const gpu::InputForm form = portable_form(p);
  std::array<Candidate, std::size(kPortableRows)> candidates;
  std::ranges::transform(kPortableRows, candidates.begin(), [&](const PortableRow& row) {
    return Candidate{{row.tiling.m(), row.tiling.n(), row.tiling.k(form.w_dtype)}, &row};
  });
  // Hopper's own constants describe WGMMA.
  gpu::Machine machine = usual_machine(device.capability == kHopper ? 80 : device.capability);
  machine.units = device.units;
  const bool sums_in_fp32 = form.x_dtype == kFp8 && device.capability >= kAda && !p.fast_accum;
  const auto can_run = [&](const Candidate& each) {
    return each.row->tiling.has_room() || !(form.blocks.depth || sums_in_fp32);
  };
  const auto is_chosen = [&](const Candidate& each) {
    return each.row->choice == choice.name && can_run(each);
  };
  const bool has_choice = std::ranges::any_of(candidates, is_chosen);
  const auto [best, slices] = gpu::best_plan<Candidate>(
      candidates, p, form, machine, slices_for(p, split_k, has_choice ? &choice : nullptr),
      [&](const Candidate& each) {
        if (has_choice) return is_chosen(each);
        return p.m <= kDecodingRows ? each.tile.m == kDecodingRows : can_run(each);
      });
  return {nullptr, best->row, form, slices, nullptr};
}

Selection hopper(std::span<const Instance> instances, Device device, const GemmShape& p,
                 int64_t split_k, const gpu::Choice& choice) {
  const Family family = family_of(p);
  const gpu::InputForm form{x_dtype_of(family), w_dtype_of(family),
                            p.blocks.depth ? gpu::kGroupwiseBlocks : ScaleBlocks{}, false, true};
  gpu::Machine machine = sm_90a;
  machine.units = device.units;
  const auto can_run = [&](const Instance& row) {
    return row.family == family && (p.fast_accum || !row.tile.fast_accum) &&
           row.tile.cluster() <= device.units;
  };
  const auto is_chosen = [&](const Instance& row) {
    return row.name == choice.name && can_run(row);
  };
  const bool has_choice = !choice.name.empty() && std::ranges::any_of(instances, is_chosen);
  const auto [row, slices] = gpu::best_plan(
      instances, p, form, machine, slices_for(p, split_k, has_choice ? &choice : nullptr),
      [&](const Instance& each) {
        if (has_choice) return is_chosen(each);
        // A pair of blocks along M would pad every group to two tiles.
        return can_run(each) && (p.grouped ? each.tile.cluster_m == 1 : !each.for_groups);
      });
  return {row, nullptr, form, slices, nullptr};
}

}  // namespace

const gpu::Machine& usual_machine(int32_t capability) {
  if (capability == kHopper) return sm_90a;
  const bool is_for_a_data_center = capability % 10 == 0 && capability < 120;
  return is_for_a_data_center ? sm_80 : sm_89;
}

Selection select_mixed(std::span<const Instance> instances, Device device, const GemmShape& p,
                       int64_t block, std::string_view choice) {
  // A step has two scales of INT4.
  const bool suits =
      p.x_dtype == Dtype::bf16 &&
      (p.w_dtype == Dtype::e2m1 || (p.w_dtype == Dtype::i4 && block % (kMixedDepth / 2) == 0));
  if (!suits || device.capability != kHopper || why_no_instance(p) || choice.starts_with(kPortable))
    return {};
  return hopper(instances, device, p, 1, gpu::Choice(choice));
}

Selection select(std::span<const Instance> instances, Device device, const GemmShape& p,
                 int64_t split_k, std::string_view choice_text) {
  const gpu::Choice choice(choice_text);
  if (device.capability != kHopper || choice.name.starts_with(kPortable)) {
    return portable(device, p, split_k, choice);
  }
  const bool decodes = p.m <= kDecodingRows;
  const char* why_slow = why_no_instance(p);
  if (!why_slow) {
    const Selection fast = hopper(instances, device, p, split_k, choice);
    // Only FP8 X has instances for decoding. Groups may be far larger than their average.
    const bool suits = !decodes || fast.form.x_dtype == kFp8 || p.grouped;
    if (fast.instance && (suits || fast.instance->name == choice.name)) return fast;
    why_slow = "the build has none of the fast ones for it";
  }
  Selection selection = portable(device, p, split_k, choice);
  selection.why_slow = decodes ? nullptr : why_slow;
  return selection;
}

}  // namespace genai_ops::cutlass_ops
