// The one op behind the MXFP4, MXFP8 and NVFP4 quantizers.
#include "core/microscale.h"
#include "core/quantize/quantize.h"

namespace genai_ops {

Results microscale(Call& call, Handle x_object, bool to_fp4, int64_t block, int64_t rounding,
                   bool blocked, Handle global_scale, Handle m_sizes, Handle seed,
                   std::string_view caller, std::string_view name) {
  call.set_name(caller.data());
  Tensor x = call.tensor(x_object, name.data(), kFloats);
  call.require_rows(x);
  if (block < 1 || block > kDeepestMixed || block % kMixedBlockUnit) {
    call.fail("the block size is " + std::to_string(block) + ", but must be a multiple of " +
              std::to_string(kMixedBlockUnit));
  }
  const int64_t rows = x.rows(), k = x.size(-1), columns = k / block;
  if (k % block || k > INT32_MAX) {
    call.fail_shape(
        x, "its last size must be a multiple of " + std::to_string(block) + ", and below 2^31");
  }
  if (rounding < int(ScaleRounding::e4m3) || rounding > int(ScaleRounding::rceil)) {
    call.fail("rounding_mode is " + std::to_string(rounding) + ", which is no RoundingMode");
  }
  MicroscaleProblem p{};
  p.rows = rows, p.k = k, p.block = block, p.x_dtype = x.dtype(), p.x = x.matrix();
  p.element = to_fp4 ? Dtype::e2m1 : Dtype::e4m3fn, p.rounding = ScaleRounding(rounding);
  std::optional<Tensor> sizes = call.optional_tensor(m_sizes, "m_sizes", kIndices);
  if (sizes) {
    if (!blocked) call.fail("m_sizes is given, but only blocked scales have groups");
    p.group_sizes = group_sizes(call, *sizes, false, x, rows, "rows");
    p.group_count = sizes->count();
    if (!p.group_count) call.fail("m_sizes is empty, but there must be a group");
  }
  if (auto scale = call.optional_tensor(global_scale, "global_scale", kF32)) {
    sizes ? require_count(call, *scale, *sizes, p.group_count, "group")
          : call.require_one_value(*scale);
    p.global_scale = scale->flat();
  }
  constexpr Dtype kSeed[] = {Dtype::i64};
  if (const auto given = call.optional_tensor(seed, "seed", kSeed)) {
    call.require_one_value(*given);
    p.seed = given->data();
  }

  Shape q_shape = x.shape(), scale_shape = x.shape();
  q_shape.back() = bytes_of(p.element, k), scale_shape.back() = columns;
  if (blocked) {
    // No sizes that the device may hold need more rows than this.
    const int64_t padded =
        sizes ? rows + (kSwizzleRows - 1) * p.group_count : round_up(rows, kSwizzleRows);
    scale_shape = {padded, round_up(columns, kSwizzleColumns)};
  }
  Tensor q = x.new_empty(q_shape, Dtype::u8, "q");
  const Tensor scale = x.new_empty(scale_shape, Dtype::u8, "scale");
  const Dtype scale_dtype = p.rounding == ScaleRounding::e4m3 ? Dtype::e4m3fn : Dtype::e8m0;
  p.q = q.matrix();
  p.scale = blocked ? BlockScales::blocked(scale.data(), scale_dtype, columns)
                    : BlockScales::strided(scale.data(), scale_dtype, columns, 1);
  p.scale.bytes = scale.count() > rows * columns ? scale.count() : 0;
  call.launch(&Backend::microscale, p);
  return {Results::Form::tuple, {q.handle(), scale.handle()}};
}

Ops microscale_ops() { return {{"_microscale", microscale}, {"_quantize_int4", quantize_int4}}; }

}  // namespace genai_ops
