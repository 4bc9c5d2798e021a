// The activation of an expert, alike for a CPU's vectors and a GPU's single values. `F` is float or
// a vector of floats, and `U` the unsigned integers of its size.
//
// A CPU compiles these once for each instruction set, so they have internal linkage.
#pragma once

#include <cstdint>

#include "core/anywhere.h"

namespace genai_ops {

// The first four are gate * (a value from 0 to 1). swiglu is gpt-oss's, which adds 1 to `up`.
enum class ActivationKind : int32_t { silu, swiglu, gelu_tanh, gelu, relu, relu2 };
inline constexpr const char* kActivationNames[] = {"silu", "swiglu", "gelu_tanh",
                                                   "gelu", "relu",   "relu2"};

struct Activation {
  ActivationKind kind;
  float alpha;  // swiglu is gate * sigmoid(alpha * gate).
  float limit;  // The gate is capped at it, and `up` is clamped to it on both sides.
};

namespace {

template <class F, class U>
struct Activated {
  // These two keep a NaN.
  GENAI_ANYWHERE static F at_most(F x, float most) { return x > most ? most - F{} : x; }
  GENAI_ANYWHERE static F at_least(F x, float least) { return x < least ? least - F{} : x; }

  // As 2^n * e^r. It is infinite from 88.4 on, and no less than e^-87.
  GENAI_ANYWHERE static F exp(F x) {
    // Adding this rounds to an integer n, and leaves n + 127 in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    x = at_most(at_least(x, -87), 89);
    const F rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const F r = x - n * 0.693359375f - n * -2.12194440e-4f, r2 = r * r;
    const F low = r * float(1.0 / 6) + 0.5f;
    const F high = r2 * float(1.0 / 720) + (r * float(1.0 / 120) + float(1.0 / 24));
    const F power = __builtin_bit_cast(F, __builtin_bit_cast(U, rounded) << 23);
    return ((high * r2 + low) * r2 + r + 1.0f) * power;
  }

  // The normal distribution, by formula 7.1.26 of Abramowitz and Stegun, to within 1e-7.
  GENAI_ANYWHERE static F probability_below(F x) {
    const F z = (x < 0 ? -x : x) * 0.707106781f, t = 1.0f / (z * 0.3275911f + 1.0f);
    const F series =
        (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t +
        0.254829592f;
    const F tail = z > 9 ? F{} : series * t * exp(-z * z) * 0.5f;
    return x < 0 ? tail : 1.0f - tail;
  }

  GENAI_ANYWHERE static F gate(const Activation& activation, F x) {
    x = at_most(x, activation.limit);
    switch (activation.kind) {
      case ActivationKind::silu:
        return x / (exp(-x) + 1.0f);
      case ActivationKind::swiglu:
        return x / (exp(x * -activation.alpha) + 1.0f);
      case ActivationKind::gelu_tanh:
        return x / (exp((x * x * -0.0713548163f - 1.59576912f) * x) + 1.0f);
      case ActivationKind::gelu:
        return x * probability_below(x);
      case ActivationKind::relu:
        return at_least(x, 0);
      default:
        return at_least(x, 0) * at_least(x, 0);
    }
  }

  GENAI_ANYWHERE static F rounded_to_bf16(F x) {
    const U bits = __builtin_bit_cast(U, x);
    return x == x ? __builtin_bit_cast(F, (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000) : x;
  }

  // The gate's activation is rounded first, as in a bf16 model.
  GENAI_ANYWHERE static F gated(const Activation& activation, F x, F up) {
    up = at_most(at_least(up, -activation.limit), activation.limit);
    if (activation.kind == ActivationKind::swiglu) up += 1.0f;
    return rounded_to_bf16(gate(activation, x)) * up;
  }
};

}  // namespace
}  // namespace genai_ops
