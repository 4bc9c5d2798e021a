#include "cutlass_ops/select.h"

#include <cstring>

#include "gpu_ops/gemm/select.h"

namespace genai_ops::cutlass_ops {
namespace {

constexpr Dtype kFp8 = Dtype::e4m3fn, kBf16 = Dtype::bf16;
// Up to here the portable kernel reads the weight once, and memory is all that counts.
constexpr int64_t kDecodingRows = 16;

std::pair<Family, gpu::InputForm> family_of(const gpu::GemmShape& p) {
  if (p.blocks.depth) {
    return {p.grouped ? Family::blockwise_grouped : Family::blockwise,
            {kFp8, kFp8, gpu::kGroupwiseBlocks, false}};
  }
  if (p.x_dtype == Dtype::i8) return {Family::int8, {Dtype::i8, Dtype::i8, {}, false}};
  if (p.w_dtype == kFp8 && p.x_dtype == kFp8) {
    return {p.grouped ? Family::rowwise_grouped : Family::rowwise, {kFp8, kFp8, {}, false}};
  }
  if (p.w_dtype == kFp8 && !p.grouped) return {Family::weight_only, {kBf16, kFp8, {}, false}};
  return {p.grouped ? Family::bf16_grouped : Family::bf16, {kBf16, kBf16, {}, false}};
}

const char* why_slow(const gpu::GemmShape& p) {
  if (p.groups_along_n) return "TMA cannot write groups along N";
  if (p.grouped && p.y_dtype == Dtype::f32) return "the fast grouped ones give no float32";
  if (p.x_dtype == Dtype::f16) return "the fast ones take bfloat16, and not float16";
  if (p.blocks.depth && (p.x_dtype != kFp8 || p.w_dtype != kFp8 || !gpu::has_whole_blocks(p))) {
    return "the fast ones take only float8_e4m3fn in blocks whose N and K are multiples of 128";
  }
  // CUTLASS counts rows, and block scales, in 32 bits. Tiles round the counts up.
  constexpr int64_t kMost = 1 << 30;
  if (p.longest_side > kMost || p.longest_side * p.blocks.along(p.most_k) > kMost) {
    return "a side of the problem is too long for the fast ones";
  }
  return nullptr;
}

}  // namespace

Selection select(std::span<const Instance> instances, const Device& device, const gpu::GemmShape& p,
                 const char* choice) {
  const bool decodes = p.m <= kDecodingRows;
  if (device.major > 9) return {nullptr, {}, "there are no kernels for GPUs newer than Hopper"};
  if (!device.is_hopper()) {
    return {nullptr, {}, decodes ? nullptr : "only Hopper has a fast one for over 16 rows"};
  }
  if (const char* reason = why_slow(p)) return {nullptr, {}, decodes ? nullptr : reason};
  const auto [family, form] = family_of(p);
  gpu::Machine machine = gpu::usual_machine();
  machine.units = device.multiprocessors;
  const Instance* const instance =
      gpu::best_row(instances, p, form, machine, choice, [&](const Instance& row) {
        const bool suits = row.family == family && (p.fast_accum || !row.tile.fast_accum);
        return suits ? ceil_div(p.most_k, row.tile.k) : 0;
      });
  if (!instance)
    return {nullptr, {}, decodes ? nullptr : "the build has none of the fast ones for it"};
  if (!std::strcmp(instance->name, choice)) return {instance, form, nullptr};
  // Results that TMA cannot store would cost two more launches.
  const bool fits = instance->tile.m <= kDecodingRows && p.widest_store == 8;
  const bool portable = !std::strcmp(choice, kPortable) || (decodes && !fits && !p.grouped);
  return {portable ? nullptr : instance, form, nullptr};
}

}  // namespace genai_ops::cutlass_ops
