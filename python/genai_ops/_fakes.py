"""Fake kernels: the shapes and dtypes of each op's results, for tracing. The core validates."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from genai_ops._backends import default_fp8


def no_result(*_: Any) -> None:
    """For the ops that only write to an argument."""


def _result_dtype(x: Tensor) -> torch.dtype:
    return torch.float16 if x.dtype == torch.float16 else torch.bfloat16


def _product(x: Tensor, w: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=_result_dtype(x))


def _fp16_product(x: Tensor, w: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=torch.float16)


def _products(xs: list[Tensor], ws: list[Tensor], *_: Any) -> list[Tensor]:
    return [_product(x, w) for x, w in zip(xs, ws, strict=True)]


def _joined_products(xs: list[Tensor], ws: list[Tensor], *_: Any) -> Tensor:
    return xs[0].new_empty((sum(map(_rows, xs)), ws[0].shape[0]), dtype=_result_dtype(xs[0]))


f8f8bf16_rowwise = f8f8bf16_rowwise_preshuffle = f8f8bf16_rowwise_batched = _product
f8f8bf16_blockwise = f8f8bf16_groupwise = f8f8bf16_tensorwise = f8f8bf16 = _product
i8i8bf16 = i8i8bf16_dynamic = bf16f8bf16_rowwise = bf16bf16bf16 = _product
f8f8bf16_rowwise_grouped_stacked = f8f8bf16_rowwise_grouped_dynamic = _product
f8f8bf16_groupwise_grouped = bf16bf16bf16_grouped_stacked = bf16bf16bf16_grouped_dynamic = _product
f8f8f16_rowwise = f8f8f16_rowwise_preshuffle = _fp16_product
f8f8bf16_rowwise_grouped = bf16bf16bf16_grouped = _products
f8f8bf16_rowwise_grouped_cat = bf16bf16bf16_grouped_cat = _joined_products


def _packed_linear(
    input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, out_features: int, *_: Any
) -> Tensor:
    return input.new_empty((*input.shape[:-1], out_features))


def _packed_gemm(XQ: Tensor, *rest: Any) -> Tensor:
    out_features, out_dtype = rest[4], rest[8]
    return XQ.new_empty((*XQ.shape[:-1], out_features), dtype=out_dtype)


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _quantized(
    x: Tensor,
    scale_shape: Sequence[int],
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    device = device or x.device
    return (
        x.new_empty(shape or x.shape, dtype=dtype or default_fp8(x.device), device=device),
        x.new_empty(scale_shape, dtype=torch.float32, device=device),
    )


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    alignment = align_rows_to or 1
    columns = (a.shape[-1] + alignment - 1) // alignment * alignment
    return _quantized(a, a.shape[:-1], output_device, shape=(*a.shape[:-1], columns))


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    *_: Any,
) -> list[Tensor]:
    return list(_quantized(input, input.shape[:-1], dtype=output_dtype))


def quantize_fp8_per_col(input: Tensor, *_: Any) -> list[Tensor]:
    return list(_quantized(input, input.shape[1:]))


def quantize_fp8_per_tensor(input: Tensor, *_: Any) -> list[Tensor]:
    return list(_quantized(input, ()))


def quantize_fp8_tensor(input: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _quantized(input, ())


def get_fp8_per_tensor_scale(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty((), dtype=torch.float32)


def quantize_fp8_per_tensor_fixed_scale(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape, dtype=default_fp8(input.device))


def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    down, along = (_rows(x) + block_m - 1) // block_m, (x.shape[-1] + block_k - 1) // block_k
    return _quantized(x, (down, along) if k_major else (along, down), output_device)


def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    return quantize_fp8_block(x, 1, group_size, output_device=output_device, k_major=k_major)


def dequantize_fp8_row(xq: Tensor, *_: Any) -> Tensor:
    return xq.new_empty(xq.shape, dtype=torch.bfloat16)


dequantize_fp8_block = dequantize_fp8_row


def silu_mul(x0: Tensor, *_: Any) -> Tensor:
    return x0.new_empty(x0.shape)


def silu_mul_quant(x0: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _quantized(x0, x0.shape[:-1])


def block_bucketize_sparse_features_inference(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    def like(tensor: Tensor | None, wanted: bool = True) -> Tensor | None:
        return tensor.new_empty(tensor.shape) if wanted and tensor is not None else None

    wants_mapping = len(rest) > 3 and rest[3]
    extras = (like(indices, wanted) for wanted in (bucketize_pos, sequence, wants_mapping))
    return lengths.new_empty(lengths.numel() * my_size), like(indices), like(weights), *extras


def block_bucketize_sparse_features(*arguments: Any) -> tuple[Tensor | None, ...]:
    return block_bucketize_sparse_features_inference(*arguments[:7])[:5]


def populate_bucketized_permute(_: Tensor, __: Tensor, bucket_mapping: Tensor) -> Tensor:
    return bucket_mapping.new_empty(bucket_mapping.shape)


def _tbe_lookup(
    weights: Tensor, __: Tensor, indices: Tensor, offsets: Tensor, *rest: Any
) -> Tensor:
    layout, names, pooling_mode, _, dtype = rest[2:7]
    dims, first_format = layout[3::7], layout[4]
    if pooling_mode != 2:
        return weights.new_empty(((offsets.shape[0] - 1) // len(names), sum(dims)), dtype=dtype)
    row_bytes = 4 + dims[0] // {3: 2, 4: 4}.get(first_format, 1)
    return weights.new_empty(
        (indices.shape[0], row_bytes if dtype == torch.uint8 else dims[0]), dtype=dtype
    )
