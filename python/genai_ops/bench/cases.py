"""What is timed: each op on cold data, and its peers in torch."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import genai_ops
from genai_ops.bench.timing import Run, rotation

BF16 = torch.bfloat16


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass
class Case:
    ours: Run
    peers: dict[str, Callable[[], Run]]
    """Builders, since a peer may turn out to be unavailable."""
    cold_bytes: int
    """The size of our rotated operand."""


def _operands(shape: Shape) -> tuple[Tensor, Tensor]:
    return torch.randn(shape.m, shape.k).to(BF16), torch.randn(shape.n, shape.k).to(BF16)


def _plain(linear: Callable[[Tensor, Tensor], Tensor], x: Tensor, w: Tensor) -> Run:
    weights = rotation(w.clone, w.nbytes)
    return lambda: linear(x, next(weights))


def _prepacked(x: Tensor, w: Tensor) -> Run:
    onednn = torch.ops.mkldnn
    weights = rotation(lambda: onednn._reorder_linear_weight(w, len(x)), w.nbytes)
    return lambda: onednn._linear_pointwise.default(x, next(weights), None, "none", [], "")


def _dense_peers(x: Tensor, w: Tensor) -> dict[str, Callable[[], Run]]:
    return {
        "F.linear bf16": lambda: _plain(F.linear, x, w),
        "F.linear fp32": lambda: _plain(F.linear, x.float(), w.float()),
        "oneDNN bf16": lambda: _prepacked(x, w),
        "oneDNN fp32": lambda: _prepacked(x.float(), w.float()),
    }


def fp8_linear(shape: Shape, recipe: str = "rowwise") -> Case:
    x, w = _operands(shape)
    linear = torch.nn.Linear(shape.k, shape.n, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(w)
    layer = genai_ops.nn.Fp8Linear.from_float(linear, recipe)
    layers = rotation(lambda: deepcopy(layer), w.numel())
    return Case(lambda: next(layers)(x), _dense_peers(x, w), w.numel())


def rowwise(shape: Shape) -> Case:
    x, w = _operands(shape)
    (xq, x_scale), (wq, w_scale) = genai_ops.quantize_fp8_row(x), genai_ops.quantize_fp8_row(w)
    ours = _plain(lambda xq, wq: genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale), xq, wq)
    return Case(ours, _dense_peers(x, w), wq.nbytes)


def weight_only(shape: Shape) -> Case:
    x, w = _operands(shape)
    wq, w_scale = genai_ops.quantize_fp8_row(w)
    ours = _plain(lambda x, wq: genai_ops.bf16f8bf16_rowwise(x, wq, w_scale), x, wq)
    return Case(ours, _dense_peers(x, w), wq.nbytes)


def dense(shape: Shape) -> Case:
    x, w = _operands(shape)
    peers = {"F.linear bf16": _dense_peers(x, w)["F.linear bf16"]}
    return Case(_plain(genai_ops.bf16bf16bf16, x, w), peers, w.nbytes)


def _quantize_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = x.abs().amax(dim=-1).clamp(min=1 / 512) / 448
    return (x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def quantize(shape: Shape) -> Case:
    """Quantizes [M, K]."""
    x = torch.randn(shape.m, shape.k).to(BF16)
    inputs = rotation(x.clone, x.nbytes)

    def compiled() -> Run:
        # Compiled code keeps its thread count, and torch falls back to eager after a few shapes.
        torch.compiler.reset()
        function = torch.compile(_quantize_in_torch, fullgraph=True, dynamic=False)
        return lambda: function(next(inputs))

    return Case(
        lambda: genai_ops.quantize_fp8_row(next(inputs)), {"torch.compile": compiled}, x.nbytes
    )


def call_overhead(shape: Shape) -> Case:
    """Warm operands, for a shape so small that only the way to the kernel counts."""
    x, w = _operands(shape)
    (xq, x_scale), (wq, w_scale) = genai_ops.quantize_fp8_row(x), genai_ops.quantize_fp8_row(w)
    ours = partial(genai_ops.f8f8bf16_rowwise, xq, wq, x_scale, w_scale)
    addmm = partial(torch.addmm, torch.zeros(shape.n), x.float(), w.float().T)
    return Case(ours, {"torch.addmm fp32": lambda: addmm}, wq.nbytes)


def memory_readers(size: int) -> dict[str, Run]:
    """Torch's ways to read `size` bytes once. The fastest stands for the memory's bandwidth."""
    data, vector = torch.ones(size // 16384, 4096), torch.ones(4096)
    return {"sum": data.sum, "mv": lambda: data.mv(vector), "amax": lambda: data.amax(dim=1)}


CASES: dict[str, Callable[[Shape], Case]] = {
    "Fp8Linear": fp8_linear,
    "Fp8Linear-weight-only": partial(fp8_linear, recipe="weight-only"),
    "f8f8bf16_rowwise": rowwise,
    "bf16f8bf16_rowwise": weight_only,
    "bf16bf16bf16": dense,
    "quantize_fp8_row": quantize,
}
