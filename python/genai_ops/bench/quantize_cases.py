"""The quantize and pointwise ops on a cold bf16 [M, K], against the same maths in torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Case, Shape
from genai_ops.bench.timing import Run, rotation

_BLOCK = 128
Quantized = tuple[Tensor, Tensor]


def _cast(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def _scale(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.float().abs().amax(dims, keepdim=True).clamp(min=1 / 512) / 448


def _dividing(x: Tensor, dims: tuple[int, ...]) -> Quantized:
    scale = _scale(x, dims)
    return _cast(x.float() / scale), scale


def _multiplying(x: Tensor, dims: tuple[int, ...]) -> Quantized:
    factor = 448 / x.float().abs().amax(dims, keepdim=True).clamp(min=1e-12)
    return _cast(x.float() * factor), 1 / factor


def _in_blocks(x: Tensor, rows: int) -> Tensor:
    """[blocks down, rows, blocks along, columns]"""
    m, k = x.shape
    if m % rows or k % _BLOCK:
        x = F.pad(x, (0, -k % _BLOCK, 0, -m % rows))
    return x.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, rows))


def _silu_mul(x0: Tensor, x1: Tensor) -> Tensor:
    return F.silu(x0.float()) * x1.float()


def _case(
    ours: Callable[..., Any],
    in_torch: Callable[..., Any],
    shape: Shape,
    prepare: Callable[[Tensor], tuple[Tensor, ...]] = lambda x: (x,),
) -> Case:
    arguments = prepare(torch.randn(shape.m, shape.k).bfloat16())
    size = sum(argument.nbytes for argument in arguments)
    inputs = rotation(lambda: [argument.clone() for argument in arguments], size)

    def compiled() -> Run:
        # Compiled code keeps its thread count, and torch falls back to eager after a few shapes.
        torch.compiler.reset()
        function = torch.compile(in_torch, fullgraph=True, dynamic=False)
        return lambda: function(*next(inputs))

    results = ours(*arguments)
    written = results.nbytes if isinstance(results, Tensor) else sum(t.nbytes for t in results)
    return Case(lambda: ours(*next(inputs)), {"torch.compile": compiled}, size, written)


def _two(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, x.flip(0)


_by_blocks = partial(genai_ops.quantize_fp8_block, block_m=_BLOCK, block_k=_BLOCK)

CASES: dict[str, Callable[[Shape], Case]] = {
    "quantize_fp8_row": partial(_case, genai_ops.quantize_fp8_row, lambda x: _dividing(x, (1,))),
    "quantize_fp8_per_row": partial(
        _case, genai_ops.quantize_fp8_per_row, lambda x: _dividing(x, (1,))
    ),
    "quantize_fp8_per_col": partial(
        _case, genai_ops.quantize_fp8_per_col, lambda x: _dividing(x, (0,))
    ),
    "quantize_fp8_per_tensor": partial(
        _case, genai_ops.quantize_fp8_per_tensor, lambda x: _dividing(x, (0, 1))
    ),
    "get_fp8_per_tensor_scale": partial(
        _case, genai_ops.get_fp8_per_tensor_scale, lambda x: _scale(x, (0, 1))
    ),
    "quantize_fp8_per_tensor_fixed_scale": partial(
        _case,
        genai_ops.quantize_fp8_per_tensor_fixed_scale,
        lambda x, scale: _cast(x.float() / scale),
        prepare=lambda x: (x, genai_ops.get_fp8_per_tensor_scale(x)),
    ),
    "quantize_fp8_block": partial(
        _case, _by_blocks, lambda x: _multiplying(_in_blocks(x, _BLOCK), (1, 3))
    ),
    "quantize_fp8_group": partial(
        _case, genai_ops.quantize_fp8_group, lambda x: _multiplying(_in_blocks(x, 1), (3,))
    ),
    "dequantize_fp8_row": partial(
        _case,
        genai_ops.dequantize_fp8_row,
        lambda q, scale: (q.float() * scale[:, None]).bfloat16(),
        prepare=genai_ops.quantize_fp8_row,
    ),
    "dequantize_fp8_block": partial(
        _case,
        partial(genai_ops.dequantize_fp8_block, block_m=_BLOCK, block_k=_BLOCK),
        lambda q, scale: (_in_blocks(q.float(), _BLOCK) * scale[:, None, :, None]).bfloat16(),
        prepare=_by_blocks,
    ),
    "silu_mul": partial(
        _case, genai_ops.silu_mul, lambda x0, x1: _silu_mul(x0, x1).bfloat16(), prepare=_two
    ),
    "silu_mul_quant": partial(
        _case,
        genai_ops.silu_mul_quant,
        lambda x0, x1: _multiplying(_silu_mul(x0, x1), (1,)),
        prepare=_two,
    ),
}
