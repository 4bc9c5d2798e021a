// The op behind the int4 recipe's quantizer.
#include "core/coding.h"
#include "core/int4.h"
#include "core/quantize/quantize.h"

namespace genai_ops {

Results quantize_int4(Call& call, Handle x_object, int64_t block, Handle importance) {
  Tensor x = call.tensor(x_object, "x", kFloats);
  call.require_rows(x);
  if (block < 1 || block > kLongestInt4Block || block % kMixedBlockUnit) {
    call.fail("a group has " + std::to_string(block) + " elements, but must have a multiple of " +
              std::to_string(kMixedBlockUnit) + ", up to " + std::to_string(kLongestInt4Block));
  }
  const int64_t k = x.size(-1);
  if (k % block) call.fail_shape(x, "its last size must be a multiple of " + std::to_string(block));
  Int4Problem p{x.rows(), k, block, x.dtype(), x.matrix(), {}, nullptr, nullptr};
  if (auto given = call.optional_tensor(importance, "importance", kF32)) {
    require_count(call, *given, x, k, "column");
    p.importance = given->flat();
  }
  Shape q_shape = x.shape(), scale_shape = x.shape();
  q_shape.back() = k / 2, scale_shape.back() = k / block;
  Quantized result{x.new_empty(q_shape, Dtype::u8, "q"),
                   x.new_empty(scale_shape, Dtype::bf16, "scale")};
  p.q = result.q.matrix(), p.scales = result.scale.data();
  call.launch(&Backend::quantize_int4, p);
  return result.tuple();
}

}  // namespace genai_ops
