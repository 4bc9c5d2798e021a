"""The quantize and pointwise ops on a cold bf16 [M, K], against the same maths in torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Case, Run, Work, relative_error
from genai_ops.bench.devices import Device
from genai_ops.bench.operands import tiled

_BLOCK = 128
_FP8 = [torch.float8_e4m3fn]
"""The device's own, where compiled code can read it."""
Quantized = tuple[Tensor, Tensor]


def _largest() -> float:
    return torch.finfo(_FP8[0]).max


def _cast(x: Tensor) -> Tensor:
    return x.clamp(-_largest(), _largest()).to(_FP8[0])


def _scale(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.float().abs().amax(dims, keepdim=True).clamp(min=1 / 512) / _largest()


def _dividing(x: Tensor, dims: tuple[int, ...]) -> Quantized:
    scale = _scale(x, dims)
    return _cast(x.float() / scale), scale


def _multiplying(x: Tensor, dims: tuple[int, ...]) -> Quantized:
    factor = _largest() / x.float().abs().amax(dims, keepdim=True).clamp(min=1e-12)
    return _cast(x.float() * factor), 1 / factor


def _in_blocks(x: Tensor, rows: int) -> Tensor:
    """[blocks down, rows, blocks along, columns]"""
    m, k = x.shape
    if m % rows or k % _BLOCK:
        x = F.pad(x, (0, -k % _BLOCK, 0, -m % rows))
    return x.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, rows))


def _silu_mul(x0: Tensor, x1: Tensor) -> Tensor:
    return F.silu(x0.float()) * x1.float()


def _values(result: Any) -> Tensor:
    """Codes are compared as they are. The peers' come cut into blocks, and padded."""
    first = result if isinstance(result, Tensor) else result[0]
    return first.flatten(2).flatten(0, 1).float() if first.dim() == 4 else first.float()


def _case(
    op: str,
    in_torch: Callable[..., Any],
    work: Work,
    device: Device,
    prepare: Callable[[Tensor], tuple[Tensor, ...]] = lambda x: (x,),
    **options: int,
) -> Case:
    m, _, k = work.shape
    device.require_memory(48 * m * k + 2 * device.cold_bytes)
    _FP8[0] = genai_ops.default_fp8(device.torch)
    ours = partial(getattr(genai_ops, op), **options)
    arguments = prepare(tiled(lambda rows: torch.randn(rows, k).bfloat16(), m).to(device.torch))
    size = sum(argument.nbytes for argument in arguments)
    inputs = device.rotation(lambda: [argument.clone() for argument in arguments], size)
    expected = getattr(genai_ops.reference, op)(*arguments, **options)
    results = [expected] if isinstance(expected, Tensor) else expected

    def error(result: Any) -> float:
        values = _values(result)
        worst = relative_error(values[:m, :k] if values.dim() == 2 else values, _values(expected))
        return worst if len(results) == 1 else max(worst, relative_error(result[1], results[1]))

    def compiled() -> Run:
        # Compiled code keeps its thread count, and torch falls back to eager after a few shapes.
        torch.compiler.reset()
        function = torch.compile(in_torch, fullgraph=True, dynamic=False)
        return lambda: function(*next(inputs))

    moved = size + sum(result.nbytes for result in results)
    return Case(
        lambda: ours(*next(inputs)), {"torch.compile": compiled}, error, size, moved, tolerance=0.02
    )


def _two(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, x.flip(0)


_BLOCKS = {"block_m": _BLOCK, "block_k": _BLOCK}
_IN_TORCH: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "quantize_fp8_row": (lambda x: _dividing(x, (1,)), {}),
    "quantize_fp8_per_row": (lambda x: _dividing(x, (1,)), {}),
    "quantize_fp8_per_col": (lambda x: _dividing(x, (0,)), {}),
    "quantize_fp8_per_tensor": (lambda x: _dividing(x, (0, 1)), {}),
    "get_fp8_per_tensor_scale": (lambda x: _scale(x, (0, 1)), {}),
    "quantize_fp8_per_tensor_fixed_scale": (
        lambda x, scale: _cast(x.float() / scale),
        {"prepare": lambda x: (x, genai_ops.get_fp8_per_tensor_scale(x))},
    ),
    "quantize_fp8_block": (lambda x: _multiplying(_in_blocks(x, _BLOCK), (1, 3)), _BLOCKS),
    "quantize_fp8_group": (lambda x: _multiplying(_in_blocks(x, 1), (3,)), {}),
    "dequantize_fp8_row": (
        lambda q, scale: (q.float() * scale[:, None]).bfloat16(),
        {"prepare": genai_ops.quantize_fp8_row},
    ),
    "dequantize_fp8_block": (
        lambda q, scale: (_in_blocks(q.float(), _BLOCK) * scale[:, None, :, None]).bfloat16(),
        {"prepare": lambda x: genai_ops.quantize_fp8_block(x, _BLOCK, _BLOCK), **_BLOCKS},
    ),
    "silu_mul": (lambda x0, x1: _silu_mul(x0, x1).bfloat16(), {"prepare": _two}),
    "silu_mul_quant": (lambda x0, x1: _multiplying(_silu_mul(x0, x1), (1,)), {"prepare": _two}),
}
CASES: dict[str, Callable[[Work, Device], Case]] = {
    op: partial(_case, op, in_torch, **options) for op, (in_torch, options) in _IN_TORCH.items()
}
