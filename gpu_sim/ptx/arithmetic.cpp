// Arithmetic, logic and comparisons.
#include <cmath>
#include <limits>

#include "gpu_sim/ptx/floats.h"
#include "gpu_sim/ptx/form.h"
#include "gpu_sim/ptx/lanewise.h"

namespace genai_ops::sim::ptx {
namespace {

template <class T>
inline constexpr uint32_t kBits = 8 * sizeof(T);

template <class T>
using Wider =
    std::conditional_t<sizeof(T) == 8,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                       std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;

// Sums and low products are unsigned here, where they wrap around.
template <class T>
Model integer(std::string_view name, Form& form, const Instruction& i) {
  using Bits = uint64_t;
  if (name == "add") return lanewise(i, [](Bits a, Bits b) { return T(a + b); });
  if (name == "sub") return lanewise(i, [](Bits a, Bits b) { return T(a - b); });
  if (name == "neg") return lanewise(i, [](Bits a) { return T(-a); });
  if (name == "abs") return lanewise(i, [](T a) { return T(a > 0 ? Bits(a) : -Bits(a)); });
  if (name == "min") return lanewise(i, [](T a, T b) { return std::min(a, b); });
  if (name == "max") return lanewise(i, [](T a, T b) { return std::max(a, b); });
  if (name == "and") return lanewise(i, [](Bits a, Bits b) { return T(a & b); });
  if (name == "or") return lanewise(i, [](Bits a, Bits b) { return T(a | b); });
  if (name == "xor") return lanewise(i, [](Bits a, Bits b) { return T(a ^ b); });
  if (name == "not") return lanewise(i, [](Bits a) { return T(~a); });
  if (name == "shl") return lanewise(i, [](Bits a, uint32_t n) { return T(n < 64 ? a << n : 0); });
  if (name == "shr") {
    return lanewise(
        i, [](T a, uint32_t n) { return T(n < kBits<T> ? a >> n : a >> (kBits<T> - 1) >> 1); });
  }
  // A GPU does not trap on a division by zero.
  if (name == "div") return lanewise(i, [](T a, T b) { return T(b ? Wider<T>(a) / b : -1); });
  if (name == "rem") return lanewise(i, [](T a, T b) { return T(b ? Wider<T>(a) % b : a); });
  const int part = form.take_one({"lo", "hi", "wide"});
  if (name == "mul" && part == 0) return lanewise(i, [](Bits a, Bits b) { return T(a * b); });
  if (name == "mul" && part == 1) {
    return lanewise(i, [](T a, T b) { return T(Wider<T>(a) * b >> kBits<T>); });
  }
  if (name == "mul" && part == 2) return lanewise(i, [](T a, T b) { return Bits(a) * Bits(b); });
  if (name == "mad" && part == 0) {
    return lanewise(i, [](Bits a, Bits b, Bits c) { return T(a * b + c); });
  }
  if (name == "mad" && part == 2) {
    return lanewise(i, [](T a, T b, Bits c) { return Bits(a) * Bits(b) + c; });
  }
  return nullptr;
}

// Where a name leaves out the rounding, the assembler may fuse a product with a sum. This never
// does.
Model single(std::string_view name, Form& form, const Instruction& i) {
  const bool rounds = form.take("rn");
  if (name == "add") return lanewise(i, [](float a, float b) { return a + b; });
  if (name == "sub") return lanewise(i, [](float a, float b) { return a - b; });
  if (name == "mul") return lanewise(i, [](float a, float b) { return a * b; });
  if (name == "neg") return lanewise(i, [](float a) { return -a; });
  if (name == "abs") return lanewise(i, [](float a) { return std::fabs(a); });
  if (name == "copysign") return lanewise(i, [](float a, float b) { return std::copysign(b, a); });
  // These pass over a NaN of either kind, and put -0 below 0.
  if (name == "min") {
    return lanewise(
        i, [](float a, float b) { return b != b || a < b || (a == b && std::signbit(a)) ? a : b; });
  }
  if (name == "max") {
    return lanewise(
        i, [](float a, float b) { return b != b || a > b || (a == b && std::signbit(b)) ? a : b; });
  }
  if (!rounds) return nullptr;
  if (name == "div") return lanewise(i, [](float a, float b) { return a / b; });
  if (name == "rcp") return lanewise(i, [](float a) { return 1 / a; });
  if (name == "fma")
    return lanewise(i, [](float a, float b, float c) { return std::fma(a, b, c); });
  return nullptr;
}

uint32_t bf16_pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto value = [&](uint32_t pair) -> double {
      return from_bits<float>(pair >> shift << 16);
    };
    return kBf16.nearest(value(a) * value(b) + value(c)) << shift;
  };
  return half(0) | half(16);
}

// A predicate is all of a warp's lanes at once.
template <class Function>
bool on_predicates(Warp& warp, const Instruction& i, Mask mask) {
  const Mask values = Function{}(warp.predicate(i.operands[1]), warp.predicate(i.operands.back()));
  return warp.set_predicate(i.operands[0], mask, values), true;
}

Model arithmetic(std::string_view name, Form& form, const Instruction& i) {
  const std::string_view type = form.take_last();
  if (type == "f32") return single(name, form, i);
  if (type == "bf16x2" && name == "fma" && form.take("rn")) {
    return lanewise(i, [](uint32_t a, uint32_t b, uint32_t c) { return bf16_pair_fma(a, b, c); });
  }
  if (type == "pred") {
    if (name == "and") return on_predicates<std::bit_and<>>;
    if (name == "or") return on_predicates<std::bit_or<>>;
    if (name == "xor") return on_predicates<std::bit_xor<>>;
    return name == "not" ? on_predicates<decltype([](Mask a, Mask) { return ~a; })> : nullptr;
  }
  return with_integer(type, [&]<class T>(T) -> Model {
    if constexpr (sizeof(T) > 1) return integer<T>(name, form, i);
    return nullptr;
  });
}

template <class T>
Model comparison(std::string_view how, const Instruction& i) {
  if (how == "eq") return lanewise(i, [](T a, T b) { return a == b; });
  if (how == "ne") return lanewise(i, [](T a, T b) { return a < b || a > b; });
  if (how == "lt") return lanewise(i, [](T a, T b) { return a < b; });
  if (how == "le") return lanewise(i, [](T a, T b) { return a <= b; });
  if (how == "gt") return lanewise(i, [](T a, T b) { return a > b; });
  if (how == "ge") return lanewise(i, [](T a, T b) { return a >= b; });
  if constexpr (std::is_same_v<T, float>) {
    if (how == "equ") return lanewise(i, [](T a, T b) { return !(a < b || a > b); });
    if (how == "neu") return lanewise(i, [](T a, T b) { return a != b; });
    if (how == "ltu") return lanewise(i, [](T a, T b) { return !(a >= b); });
    if (how == "leu") return lanewise(i, [](T a, T b) { return !(a > b); });
    if (how == "gtu") return lanewise(i, [](T a, T b) { return !(a <= b); });
    if (how == "geu") return lanewise(i, [](T a, T b) { return !(a < b); });
    if (how == "num") return lanewise(i, [](T a, T b) { return !std::isunordered(a, b); });
    if (how == "nan") return lanewise(i, [](T a, T b) { return std::isunordered(a, b); });
  }
  return nullptr;
}

// Each digit of `choice` names a byte of the two, or with 8 more, that byte's sign.
uint32_t permuted(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const uint8_t byte = (uint64_t{high} << 32 | low) >> 8 * (choice & 7);
    result |= uint32_t(choice & 8 ? uint8_t(int8_t(byte) >> 7) : byte) << 8 * i;
  }
  return result;
}

template <class T>
Model bit_field(std::string_view name, Form& form, const Instruction& i) {
  using U = std::make_unsigned_t<T>;
  static constexpr auto field = [](uint8_t start, uint8_t length) {
    const U ones = length >= kBits<T> ? U(-1) : U((U(1) << length) - 1);
    return start >= kBits<T> ? U(0) : U(ones << start);
  };
  if (name == "popc") return lanewise(i, [](U a) { return std::popcount(a); });
  if (name == "clz") return lanewise(i, [](U a) { return std::countl_zero(a); });
  if (name == "brev") {
    return lanewise(i, [](U a) {
      U reversed = 0;
      for (uint32_t bit = 0; bit < kBits<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  }
  if (name == "bfind") {
    if (std::is_signed_v<T> || !form.take("shiftamt")) return nullptr;
    return lanewise(i, [](U a) { return a ? std::countl_zero(a) : -1; });
  }
  if (name == "bfi") {
    return lanewise(i, [](U a, U b, uint8_t start, uint8_t length) {
      return U((b & ~field(start, length)) | (a << start % kBits<T> & field(start, length)));
    });
  }
  return lanewise(i, [](T a, uint8_t start, uint8_t length) {
    const U taken = field(start, length);
    if (!taken) return T(length ? a >> (kBits<T> - 1) >> 1 : 0);
    const int above = std::countl_zero(taken);
    return T(T(U(a) << above) >> (above + start));
  });
}

}  // namespace

Decoders arithmetic_decoders() {
  Decoders all;
  for (const char* name : {"add", "sub", "neg", "abs", "min", "max", "and", "or", "xor", "not",
                           "shl", "shr", "div", "rem", "mul", "mad", "fma", "rcp", "copysign"}) {
    all.emplace(name, [=](Form& form, Instruction& i) { return arithmetic(name, form, i); });
  }
  for (const char* name : {"popc", "clz", "brev", "bfind", "bfi", "bfe"}) {
    all.emplace(name, [=](Form& form, Instruction& i) {
      return with_integer(form.take_last(), [&]<class T>(T) -> Model {
        if constexpr (sizeof(T) >= 4) return bit_field<T>(name, form, i);
        return nullptr;
      });
    });
  }
  all.emplace("setp", [](Form& form, Instruction& i) {
    const std::string_view how = form.take_first(), type = form.take_last();
    if (type == "f32") return comparison<float>(how, i);
    return with_integer(type, [&]<class T>(T) { return comparison<T>(how, i); });
  });
  all.emplace("selp", [](Form& form, Instruction& i) {
    return with_bits(form.take_last(), [&](auto) {
      return lanewise(i, [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
    });
  });
  all.emplace("prmt", [](Form& form, Instruction& i) {
    form.take("b32");
    return lanewise(i, [](uint32_t a, uint32_t b, uint32_t c) { return permuted(a, b, c); });
  });
  all.emplace("shf", [](Form& form, Instruction& i) -> Model {
    if (!form.take_all({"wrap", "b32"})) return nullptr;
    static constexpr auto both = [](uint32_t low, uint64_t high) { return high << 32 | low; };
    if (form.take_one({"l", "r"}) == 0) {
      return lanewise(i, [](uint32_t a, uint32_t b, uint8_t n) {
        return uint32_t(both(a, b) << n % 32 >> 32);
      });
    }
    return lanewise(
        i, [](uint32_t a, uint32_t b, uint8_t n) { return uint32_t(both(a, b) >> n % 32); });
  });
  return all;
}

}  // namespace genai_ops::sim::ptx
