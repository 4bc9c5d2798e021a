#include "core/gemm/packing.h"

#include "core/huge_pages.h"

namespace genai_ops {

const WeightLayout& layout_named(std::string_view name) {
  std::string names;
  for (const WeightLayout& layout : kPackedLayouts) {
    if (name == layout.name) return layout;
    names += (names.empty() ? "" : ", ") + std::string(layout.name);
  }
  throw Error(Error::Kind::value,
              "layout is '" + std::string(name) + "', but must be one of " + names);
}

Shape packed_shape(const WeightLayout& layout, Dtype dtype, int64_t n, int64_t k) {
  if (is_preshuffled(layout) && k % kShuffleDepth) {
    throw Error(Error::Kind::value, "K is " + std::to_string(k) + ", but the layout " +
                                        layout.name + " needs a multiple of " +
                                        std::to_string(kShuffleDepth));
  }
  const int64_t row_bytes = layout.row_bytes(dtype, k);
  if (!layout.is_tiled()) return {n, row_bytes};
  return {ceil_div(n, layout.rows), row_bytes / layout.depth, layout.rows, layout.depth};
}

Tensor packed_weight(Call& call, Handle weight, Dtypes allowed, const WeightLayout& layout,
                     int64_t n, int64_t k) {
  constexpr Dtype kHalved[] = {Dtype::e4m3fnuz};
  Tensor packed = call.tensor(weight, "weight", layout.halved ? Dtypes(kHalved) : allowed);
  constexpr uint64_t kLongest = uint64_t{1} << 56;  // Its count of bits still fits.
  if (uint64_t(n | k) >= kLongest || packed.shape() != packed_shape(layout, packed.dtype(), n, k)) {
    call.fail(packed.label() + " is not the packed form of " + to_text(Shape{n, k}));
  }
  return packed;
}

bool is_for_another_backend(Call& call, const WeightLayout& layout, Dtype element, int64_t k) {
  const Backend& backend = call.backend();
  if (layout.halved) return backend.fp8 != Dtype::e4m3fnuz;
  return is_in_wide_panels(layout) &&
         backend.layout_for({backend.target, element, k, false, false}) != layout;
}

Tensor pack(Call& call, Tensor plain, const WeightLayout& layout) {
  call.require_dims(plain, 2, 2, "[N, K]");
  const Dtype dtype = plain.dtype();
  const int64_t n = plain.size(0), k = plain.size(1);
  const Tensor packed =
      plain.new_empty(packed_shape(layout, dtype, n, k), packed_dtype(layout, dtype), plain.name());
  if (packed.is_cpu() && packed.data()) use_huge_pages(packed.data(), packed.count());
  call.launch(&Backend::pack,
              PackProblem{layout, dtype, n, k, plain.matrix(), packed.data(), false});
  return packed;
}

Tensor unpack(Call& call, Tensor packed, const WeightLayout& layout, int64_t n, int64_t k) {
  const Dtype dtype = layout.halved ? Dtype::e4m3fn : packed.dtype();
  Tensor plain = packed.new_empty({n, bytes_of(dtype, k)}, dtype, packed.name());
  call.launch(&Backend::pack,
              PackProblem{layout, dtype, n, k, plain.matrix(), packed.flat(), true});
  return plain;
}

}  // namespace genai_ops
