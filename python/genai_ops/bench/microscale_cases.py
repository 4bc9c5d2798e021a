"""The MX and NVFP4 quantizers on a cold bf16 [M, K], against the same maths in torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Case, NotMeasured, Run, Work, relative_error
from genai_ops.bench.devices import Device
from genai_ops.bench.operands import tiled
from genai_ops.ops.codes import code_values, joined_nibbles

Quantized = tuple[Tensor, Tensor]


def _blocks(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, size))
    return blocks, blocks.abs().amax(-1, keepdim=True)


def _e2m1(values: Tensor) -> Tensor:
    size = values.abs()
    steps = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
    return joined_nibbles(
        (steps.round().clamp(max=7) + 8 * (values < 0)).to(torch.uint8).flatten(1)
    )


def _mxfp4(x: Tensor) -> Quantized:
    blocks, amax = _blocks(x, 32)
    exponent = amax.log2().ceil().clamp(min=-125) - 2
    return _e2m1(blocks / exponent.exp2()), genai_ops.to_blocked((exponent[..., 0] + 127).byte())


def _nvfp4(x: Tensor, _: None) -> Quantized:
    blocks, amax = _blocks(x, 16)
    scale = (amax / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    return _e2m1(blocks * (1 / scale.float())), genai_ops.to_blocked(scale[..., 0])


def _mxfp8(x: Tensor) -> Quantized:
    blocks, amax = _blocks(x, 32)
    exponent = (amax / 448).log2().ceil().clamp(min=-127)
    return (exponent + 127).byte(), (blocks / exponent.exp2()).flatten(1).to(torch.float8_e4m3fn)


def _values(result: Quantized) -> Tensor:
    """Of the codes, which are the result that has FP8 or FP4."""
    if result[1].dtype == torch.float8_e4m3fn and result[1].numel() == 32 * result[0].numel():
        return result[1].float()
    return code_values(result[0], "float4_e2m1fn_x2")


def _case(
    op: str, in_torch: Callable[..., Quantized], rest: list[Any], work: Work, device: Device
) -> Case:
    m, _, k = work.shape
    if k % 32:
        raise NotMeasured(f"K is {k}, but must be a multiple of 32")
    device.require_memory(64 * m * k + 2 * device.cold_bytes)
    x = tiled(lambda rows: torch.randn(rows, k).bfloat16(), m).to(device.torch)
    inputs, ours = device.rotation(x.clone, x.nbytes), getattr(genai_ops, op)
    expected = getattr(genai_ops.reference, op)(x, *rest)

    def compiled() -> Run:
        torch.compiler.reset()
        function = torch.compile(in_torch, fullgraph=True, dynamic=False)
        return lambda: function(next(inputs), *rest)

    return Case(
        lambda: ours(next(inputs), *rest),
        {"torch.compile": compiled},
        lambda result: relative_error(_values(result), _values(expected)),
        x.nbytes,
        x.nbytes + sum(each.nbytes for each in expected),
    )


CASES: dict[str, Callable[[Work, Device], Case]] = {
    "triton_quantize_mx4": partial(_case, "triton_quantize_mx4", _mxfp4, []),
    "triton_quantize_nvfp4": partial(_case, "triton_quantize_nvfp4", _nvfp4, [None]),
    "to_mxfp8": partial(_case, "to_mxfp8", _mxfp8, []),
}
