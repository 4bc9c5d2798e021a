// The quantize ops with one scale for each block.
#include "core/ops.h"
#include "core/quantize/quantize.h"

namespace genai_ops {
namespace {

using nb::handle;

Quantized quantize_blocks(Call& call, const Tensor& x, handle scale_ub,
                          QuantizeProblem::ByBlock blocks, bool k_major) {
  Quantize quantize(call, x, Granularity::block, kMultiplyingRecipe);
  quantize.cap(scale_ub);
  quantize.problem.by_block = blocks;
  const int64_t down = ceil_div(x.rows(), blocks.rows);
  const int64_t along = ceil_div(x.size(-1), blocks.columns);
  if (k_major) {
    quantize.problem.scale.row_bytes *= along;
  } else {
    quantize.problem.scale.depth_bytes *= down;
  }
  return quantize.run(x.shape(), k_major ? Shape{down, along} : Shape{along, down});
}

nb::tuple quantize_fp8_block(handle x_object, int64_t block_m, int64_t block_k, handle scale_ub,
                             bool /*use_triton*/, handle output_device, bool k_major) {
  Call call("quantize_fp8_block");
  const Tensor x = call.tensor(x_object, "x", kFloats);
  call.require_rows(x);
  call.require_positive(block_m, "block_m");
  call.require_positive(block_k, "block_k");
  return quantize_blocks(call, x, scale_ub, {block_m, block_k, false, {}, 0}, k_major)
      .tuple(output_device);
}

nb::tuple quantize_fp8_group(handle x_object, int64_t group_size, handle scale_ub, handle m_sizes,
                             bool k_major, bool /*use_triton*/, handle output_device) {
  Call call("quantize_fp8_group");
  const Tensor x = call.tensor(x_object, "x", kFloats);
  call.require_rows(x);
  call.require_positive(group_size, "group_size");
  QuantizeProblem::ByBlock blocks{1, group_size, !m_sizes.is_none(), {}, 0};
  std::optional<Tensor> sizes = call.optional_tensor(m_sizes, "m_sizes", kIndices);
  if (sizes) {
    blocks.group_sizes = group_sizes(call, *sizes, false, x, x.rows(), "rows");
    blocks.group_count = sizes->count();
  }
  return quantize_blocks(call, x, scale_ub, blocks, k_major).tuple(output_device);
}

}  // namespace

void bind_block_quantizers(nb::module_& module) {
  module.def("quantize_fp8_block", quantize_fp8_block, required("x"), nb::arg("block_m") = 256,
             nb::arg("block_k") = 256, optional("scale_ub"), nb::arg("use_triton") = true,
             optional("output_device"), nb::arg("k_major") = true);
  module.def("quantize_fp8_group", quantize_fp8_group, required("x"), nb::arg("group_size") = 128,
             optional("scale_ub"), optional("m_sizes"), nb::arg("k_major") = true,
             nb::arg("use_triton") = true, optional("output_device"));
}

}  // namespace genai_ops
