// The contracts of the quantize and pointwise micro-kernels. Each works on a part of one row, which
// it takes in runs of elements that share a scale; the last run may be short.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/microscale.h"
#include "cpu_ops/by_dtype.h"

namespace genai_ops::cpu {

// Where runs are of one element, arrays with a value for each run are padded to a multiple of this.
inline constexpr int64_t kWidestVector = 16;

// A tile is read twice, the second time from cache. This much fits any L2.
inline constexpr int64_t kSmallTileBytes = 128 << 10;

// q = x / factor, or x * factor.
struct EncodeArgs {
  const uint8_t* x;
  uint8_t* q;
  int64_t count, run;
  const float* factors;
  const float* amaxes;  // No less than each run's largest magnitude, or NaN.
  bool multiplies;
  int64_t ahead;  // The data this many bytes further on in x is fetched meanwhile.
  // These select the random bits, in stochastic rounding.
  uint32_t key;
  int64_t first_column;
};

struct QuantizeKernels {
  using SiluMul = void (*)(const uint8_t* x, const uint8_t* up, uint8_t* y, int64_t count);

  // Raises amaxes[i] to the largest magnitude in run i. NaN counts as the largest of all.
  ByDtype<void (*)(const uint8_t* x, int64_t count, int64_t run, float* amaxes)> raise_amaxes;
  ByDtype<ByDtype<void (*)(const EncodeArgs&)>> encode;  // By x's type, then q's.
  ByDtype<ByDtype<void (*)(const EncodeArgs&)>> encode_stochastic;
  ByDtype<void (*)(const uint8_t* q, float scale, uint8_t* y, int64_t count)> dequantize;
  ByDtype<SiluMul> silu_mul, silu_mul_to_f32;
  // y = x * factor. By x's type, then y's.
  ByDtype<ByDtype<void (*)(const uint8_t* x, float factor, uint8_t* y, int64_t count)>>
      multiply_row;
  // sums += x * factor. `sums` is padded to a multiple of kWidestVector.
  ByDtype<void (*)(const uint8_t* x, float factor, float* sums, int64_t count)> add_row;
  ByDtype<void (*)(const MicroscaleProblem&, const MicroscaleRow&)> microscale;  // A whole row.
  // Of bf16. `up` may be null, and is readable up to a whole vector.
  void (*activate)(const Activation&, const uint8_t* gate, const uint8_t* up, uint8_t* y,
                   int64_t count);
  // The steps of a decoder block, as core/decoder.h has them. Only `add` may overwrite an input.
  ByDtype<void (*)(const uint8_t* x, const uint8_t* weight, float epsilon, uint8_t* y,
                   int64_t count)>
      rms_norm;
  ByDtype<void (*)(const uint8_t* x, const uint8_t* cos, const uint8_t* sin, uint8_t* y,
                   int64_t count)>
      rotate;
  ByDtype<void (*)(const uint8_t* a, const uint8_t* b, uint8_t* y, int64_t count)> add;
  ByDtype<void (*)(const Activation&, const uint8_t* x, const uint8_t* up, uint8_t* y,
                   int64_t count)>
      gate;
  int64_t tile_bytes = kSmallTileBytes;  // The most that a tile of blocks should take.
};

}  // namespace genai_ops::cpu
