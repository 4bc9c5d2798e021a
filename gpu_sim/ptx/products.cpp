// The tensor cores: mma.sync and WGMMA, in the layouts of NVIDIA's PTX manual. Both take 32 bytes
// of K. Sums are in fp32 or int32, in the order of K.
//
// WGMMA is worked out when it is issued. But until it has been waited for, nothing may use its sums
// or change its operands, so a kernel passes only if it would with the product at any time between.
#include <charconv>
#include <utility>

#include "gpu_sim/ptx/floats.h"
#include "gpu_sim/ptx/form.h"
#include "gpu_sim/ptx/machine.h"
#include "gpu_sim/ptx/tensor_map.h"

#ifdef __x86_64__
#define GENAI_FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define GENAI_FOR_EACH_CPU
#endif

namespace genai_ops::sim::ptx {
namespace {

constexpr int kDepthBytes = 32, kWarpRows = 16, kMostColumns = 256, kWarps = 4;

enum class Type { s8, e4m3, f16, bf16 };

// An int8 product fits a float exactly, and so does the sum of 32.
template <Type kType>
struct Elements {
  static constexpr int kBytes = kType <= Type::e4m3 ? 1 : 2, kDepth = kDepthBytes / kBytes;

  // Writes `bytes` of them as floats, `stride` apart.
  static void read(const void* from, int bytes, float* to, int stride) {
    const uint8_t* const data = static_cast<const uint8_t*>(from);
    for (int i = 0; i < bytes; i += kBytes, to += stride) {
      if (kType == Type::s8) *to = int8_t(data[i]);
      if (kType == Type::e4m3) *to = kValues<kE4m3>[data[i]];
      if (kType == Type::f16) *to = kValues<kF16>[data[i] | data[i + 1] << 8];
      if (kType == Type::bf16) *to = from_bits<float>((data[i] | data[i + 1] << 8) << 16);
    }
  }

  // Lane l has 4 bytes of each half of K, from byte 4 * (l % 4) on. `a` has them for row l / 4 and
  // the row 8 below in turn, and `b` for column l / 4.
  static void read_a(Warp& warp, const Operand* a, float* to) {
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int lane = i / 4, row = lane / 4 + i % 2 * 8, byte = i % 4 / 2 * 16 + lane % 4 * 4;
      read(warp[a[i % 4]] + lane, 4, to + row * kDepth + byte / kBytes, 1);
    }
  }
  static void read_b(Warp& warp, const Operand* b, float* to) {
    for (int i = 0; i < 2 * kLanes; ++i) {
      const int lane = i / 2, byte = i % 2 * 16 + lane % 4 * 4;
      read(warp[b[i % 2]] + lane, 4, to + byte / kBytes * 8 + lane / 4, 8);
    }
  }
};

// A is [16, depth], and B is [depth, columns].
GENAI_FOR_EACH_CPU void multiply(float* __restrict sums, const float* a, const float* b, int depth,
                                 int columns) {
  using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));
  for (int row = 0; row < kWarpRows; row += 8) {
    for (int column = 0; column < columns; column += 8) {
      Eight own[8];
      const auto sums_of = [&](int i) {
        return reinterpret_cast<Eight*>(sums + (row + i) * columns + column);
      };
      for (int i = 0; i < 8; ++i) own[i] = *sums_of(i);
      for (int k = 0; k < depth; ++k) {
        const Eight of_b = *reinterpret_cast<const Eight*>(b + k * columns + column);
        for (int i = 0; i < 8; ++i) own[i] += a[(row + i) * depth + k] * of_b;
      }
      for (int i = 0; i < 8; ++i) *sums_of(i) = own[i];
    }
  }
}

// Each four registers have 8 columns: 2 * (l % 4) and the next, in row l / 4 and then 8 below.
// Without `from`, the sums start at zero.
template <Type kType>
void add_product(Warp& warp, const Operand* to, const Operand* from, const float* a, const float* b,
                 int columns) {
  float sums[kWarpRows * kMostColumns];
  const auto for_sums = [&](const auto& body) {
    for (int i = 0; i < columns / 2; ++i) {
      uint64_t *const result = warp[to[i]], *const earlier = from ? warp[from[i]] : result;
      float* const first = sums + i / 2 % 2 * 8 * columns + i / 4 * 8 + i % 2;
      for (int lane = 0; lane < kLanes; ++lane) {
        body(first[lane / 4 * columns + lane % 4 * 2], earlier[lane], result[lane]);
      }
    }
  };
  if (kType == Type::s8 || !from) {
    std::fill_n(sums, kWarpRows * columns, 0);
  } else {
    for_sums([](float& sum, uint64_t earlier, uint64_t) { sum = from_bits<float>(earlier); });
  }
  multiply(sums, a, b, Elements<kType>::kDepth, columns);
  for_sums([&](float sum, uint64_t earlier, uint64_t& result) {
    result = kType == Type::s8 ? uint32_t((from ? earlier : 0) + int32_t(sum)) : to_bits(sum);
  });
}

// 4 results, 4 of A, 2 of B, and 4 sums.
template <Type kType>
bool warp_product(Warp& warp, const Instruction& i, Mask mask) {
  if (mask != ~0u) throw Failure("some lanes have not come");
  float a[kWarpRows * kDepthBytes], b[kDepthBytes * 8];
  Elements<kType>::read_a(warp, &i.operands[4], a),
      Elements<kType>::read_b(warp, &i.operands[8], b);
  return add_product<kType>(warp, &i.operands[0], &i.operands[10], a, b, 8), true;
}

using Action = void (*)(std::span<Warp> warps, Warpgroup& group, const Instruction& i);

// The last of a warpgroup to come acts for all.
template <Action kAction>
bool as_a_warpgroup(Warp& warp, const Instruction& i, Mask mask) {
  if (std::exchange(warp.has_met, false)) return true;
  Block& block = *warp.block;
  const size_t number = warp.number / kWarps;
  if (mask != ~0u || (number + 1) * kWarps > block.warps.size())
    throw Failure("some lanes have not come");
  const std::span<Warp> warps(&block.warps[number * kWarps], kWarps);
  warp.meeting = &i;
  if (std::ranges::count(warps, &i, &Warp::meeting) < kWarps) return false;
  kAction(warps, block.warpgroups[number], i);
  for (Warp& each : warps) each.meeting = nullptr, each.has_met = &each != &warp;
  return true;
}

// Reads `rows` of an operand that lies along K, as a descriptor says.
template <Type kType>
void read_described(std::span<Warp> warps, Operand operand, int rows, float* to, int row_stride,
                    int k_stride, ProductInputs& inputs) {
  const uint64_t descriptor = *warps[0][operand];
  for (Warp& warp : warps) {
    if (std::count(warp[operand], warp[operand] + kLanes, descriptor) < kLanes) {
      throw Failure("the lanes' descriptors differ");
    }
  }
  const auto field = [&](int first_bit) { return uint32_t(descriptor >> first_bit & 0x3FFF) << 4; };
  if (descriptor >> 49 & 7) throw Failure("a descriptor's base offset has no model");
  const uint32_t swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0;
  Block& block = *warps[0].block;
  for (int i = 0; i < 2 * rows; ++i) {
    // Rows come in eights, a stride apart. Without a swizzle, so do the chunks along K.
    const uint32_t row = i / 2, within = swizzle ? row % 8 * swizzle + i % 2 * kChunk
                                                 : row % 8 * kChunk + i % 2 * field(16);
    const uint32_t address = swizzled(field(0) + row / 8 * field(32) + within, swizzle);
    const uint8_t* const chunk = block.shared_at(address, kChunk, kChunk);
    if (block.is_unfenced[address / kChunk]) block.require_fenced(address, kChunk);
    std::memcpy(&inputs.chunks[inputs.addresses.size() * kChunk], chunk, kChunk);
    inputs.addresses.push_back(address);
    const int k = i % 2 * Elements<kType>::kDepth / 2;
    Elements<kType>::read(chunk, kChunk, to + row * row_stride + k * k_stride, k_stride);
  }
}

// The sums, A as a descriptor or in 4 registers, B's descriptor, and whether to keep the sums. Then
// come the signs of floats, and whether 16-bit operands are transposed. The mode is N.
template <Type kType, bool kFromRegisters>
void group_product(std::span<Warp> warps, Warpgroup& group, const Instruction& i) {
  constexpr int kDepth = Elements<kType>::kDepth, kRows = kWarps * kWarpRows;
  const int columns = i.mode;
  const Operand *const a = &i.operands[columns / 2], *const b = a + (kFromRegisters ? 4 : 1);
  for (const Operand* option = b + 2; option <= &i.operands.back(); ++option) {
    if (*warps[0][*option] != (option < b + 4))
      throw Failure("a sign or a transposition has no model");
  }
  float of_a[kRows * kDepth], of_b[kDepth * kMostColumns];
  ProductInputs inputs{
      group.committed + 1, {}, std::vector<uint8_t>((kRows + columns) * kDepthBytes)};
  inputs.addresses.reserve(inputs.chunks.size() / kChunk);
  if (!kFromRegisters) read_described<kType>(warps, *a, kRows, of_a, kDepth, 1, inputs);
  read_described<kType>(warps, *b, columns, of_b, 1, columns, inputs);
  for (Warp& warp : warps) {
    float* const own = of_a + warp.number % kWarps * kWarpRows * kDepth;
    if (kFromRegisters) Elements<kType>::read_a(warp, a, own);
    const Operand* const sums = i.operands.data();
    add_product<kType>(warp, sums, warp.predicate(b[1]) ? sums : nullptr, own, of_b, columns);
    warp.product_groups.resize(warp.block->cluster->launch.program.registers);
    for (int j = 0; j < columns / 2; ++j) warp.product_groups[sums[j].index] = inputs.group;
  }
  group.in_flight.push_back(std::move(inputs));
}

void fence(std::span<Warp>, Warpgroup&, const Instruction&) {}
void commit(std::span<Warp>, Warpgroup& group, const Instruction&) { ++group.committed; }

void wait(std::span<Warp> warps, Warpgroup& group, const Instruction& i) {
  const uint32_t latest = std::min<uint32_t>(*warps[0][i.operands[0]], group.committed);
  group.awaited = std::max(group.awaited, group.committed - latest);
  const uint8_t* const shared = warps[0].block->shared.data();
  for (auto& all = group.in_flight; !all.empty() && all[0].group <= group.awaited;
       all.pop_front()) {
    for (size_t j = 0; j < all[0].addresses.size(); ++j) {
      if (std::memcmp(shared + all[0].addresses[j], &all[0].chunks[j * kChunk], kChunk)) {
        throw Failure("an operand was overwritten before its product was waited for");
      }
    }
  }
}

// Takes the types of the sums, of A and of B.
template <class With>
Model with_operands(Form& form, const With& with) {
  const std::string_view type = form.take_last();
  if (form.take_last() != type || form.take_last() != (type == "s8" ? "s32" : "f32"))
    return nullptr;
  if (type == "s8") return with.template operator()<Type::s8>();
  if (type == "e4m3") return with.template operator()<Type::e4m3>();
  if (type == "f16") return with.template operator()<Type::f16>();
  return type == "bf16" ? with.template operator()<Type::bf16>() : nullptr;
}

Model decode_warp_product(Form& form, Instruction& i) {
  i.needs = Instruction::Needs::all, form.take_last();
  if (!form.take_all({"sync", "aligned", "row", "col"})) return nullptr;
  return with_operands(form, [&]<Type kType>() -> Model {
    return form.take(Elements<kType>::kBytes == 1 ? "m16n8k32" : "m16n8k16") ? warp_product<kType>
                                                                             : nullptr;
  });
}

Model decode_group_product(Form& form, Instruction& i) {
  i.needs = Instruction::Needs::all, i.may_touch_sums = true;
  if (!form.take_all({"sync", "aligned"})) return nullptr;
  if (form.take("fence")) return as_a_warpgroup<fence>;
  if (form.take("commit_group")) return as_a_warpgroup<commit>;
  if (form.take("wait_group")) return as_a_warpgroup<wait>;
  if (!form.take("mma_async")) return nullptr;
  const std::string_view shape = form.take_first();  // As in m64n128k32.
  std::from_chars(shape.begin() + shape.find('n') + 1, shape.end(), i.mode);
  const bool is_from_registers = std::ranges::count(i.text, '{') == 2;
  return with_operands(form, [&]<Type kType>() -> Model {
    if (is_from_registers) return as_a_warpgroup<group_product<kType, true>>;
    return as_a_warpgroup<group_product<kType, false>>;
  });
}

}  // namespace

Decoders product_decoders() {
  return {{"mma", decode_warp_product}, {"wgmma", decode_group_product}};
}

}  // namespace genai_ops::sim::ptx
