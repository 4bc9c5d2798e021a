// mov and cvt.
#include <limits>

#include "gpu_sim/ptx/floats.h"
#include "gpu_sim/ptx/form.h"
#include "gpu_sim/ptx/lanewise.h"

namespace genai_ops::sim::ptx {
namespace {

// A copy of sums that are in flight is in flight too. The assembler gives both one register.
bool move(Warp& warp, const Instruction& i, Mask mask) {
  uint64_t *const to = warp[i.operands[0]], *const from = warp[i.operands[1]];
  for_lanes(mask, [&](int lane) { to[lane] = from[lane] + i.operands[1].offset; });
  std::vector<uint32_t>& groups = warp.product_groups;
  if (!groups.empty()) groups[i.operands[0].index] = groups[i.operands[1].index];
  return true;
}

// The mode is the bits of each part.
bool pack(Warp& warp, const Instruction& i, Mask mask) {
  for_lanes(mask, [&](int lane) {
    uint64_t whole = 0;
    for (size_t part = i.operands.size() - 1; part > 0; --part) {
      whole = whole << i.mode | (warp[i.operands[part]][lane] & ~uint64_t{0} >> (64 - i.mode));
    }
    warp[i.operands[0]][lane] = whole;
  });
  return true;
}

bool unpack(Warp& warp, const Instruction& i, Mask mask) {
  for_lanes(mask, [&](int lane) {
    const uint64_t whole = warp[i.operands.back()][lane];
    for (size_t part = 0; part + 1 < i.operands.size(); ++part) {
      warp[i.operands[part]][lane] = whole >> part * i.mode;
    }
  });
  return true;
}

Model decode_move(Form& form, Instruction& i) {
  if (form.take("pred")) {
    // Whether the source is a number, which counts for all lanes.
    i.mode = std::isdigit(i.text[i.text.find_first_not_of(", \t-", i.text.find(','))]);
    return [](Warp& warp, const Instruction& own, Mask mask) {
      const Mask source = warp.predicate(own.operands[1]);
      return warp.set_predicate(own.operands[0], mask, own.mode && source ? ~0u : source), true;
    };
  }
  return with_bits(form.take_last(), [&]<class T>(T) -> Model {
    if (i.operands.size() == 2) return i.may_touch_sums = true, move;
    i.mode = 8 * sizeof(T) / (i.operands.size() - 1);
    return i.text.find('{') > i.text.find(',') ? pack : unpack;
  });
}

template <class T>
T saturated(float value) {
  constexpr T kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
  return value != value           ? 0
         : value <= float(kLeast) ? kLeast
         : value >= float(kMost)  ? kMost
                                  : T(value);
}

// The first of two values goes into the upper half.
template <const FloatType& kType, bool kSaturates = false>
Model narrow_pair(const Instruction& i) {
  return lanewise(i, [](float high, float low) {
    return kType.nearest(high, kSaturates) * 2 * kType.sign() | kType.nearest(low, kSaturates);
  });
}

Model from_single(std::string_view to, Form& form, const Instruction& i) {
  if (form.take("rn")) {
    if (to == "f16") return lanewise(i, [](float a) { return kF16.nearest(a); });
    if (to == "bf16") return lanewise(i, [](float a) { return kBf16.nearest(a); });
    if (to == "f16x2") return narrow_pair<kF16>(i);
    if (to == "bf16x2") return narrow_pair<kBf16>(i);
    return to == "e4m3x2" && form.take("satfinite") ? narrow_pair<kE4m3, true>(i) : nullptr;
  }
  const int rounding = form.take_one({"rzi", "rni"});
  if (to == "f32" && rounding == 1) return lanewise(i, [](float a) { return std::nearbyint(a); });
  return with_integer(to, [&]<class T>(T) -> Model {
    if (rounding == 0) return lanewise(i, [](float a) { return saturated<T>(a); });
    if (rounding == 1) return lanewise(i, [](float a) { return saturated<T>(std::nearbyint(a)); });
    return nullptr;
  });
}

Model decode_conversion(Form& form, Instruction& i) {
  const std::string_view from = form.take_last(), to = form.take_last();
  if (from == "f32") return from_single(to, form, i);
  if (to == "f32" && from == "f16") return lanewise(i, [](uint16_t a) { return kValues<kF16>[a]; });
  if (to == "f32" && from == "bf16")
    return lanewise(i, [](uint16_t a) { return kValues<kBf16>[a]; });
  if (to == "f16x2" && from == "e4m3x2" && form.take("rn")) {
    return lanewise(i, [](uint16_t a) {
      return kF16.nearest(kValues<kE4m3>[a >> 8]) << 16 | kF16.nearest(kValues<kE4m3>[a & 255]);
    });
  }
  return with_integer(from, [&]<class From>(From) -> Model {
    if (to == "f32" && form.take("rn")) return lanewise(i, [](From a) { return float(a); });
    return with_integer(to,
                        [&]<class To>(To) { return lanewise(i, [](From a) { return To(a); }); });
  });
}

}  // namespace

Decoders conversion_decoders() { return {{"mov", decode_move}, {"cvt", decode_conversion}}; }

}  // namespace genai_ops::sim::ptx
