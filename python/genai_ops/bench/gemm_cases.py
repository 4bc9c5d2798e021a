"""The GEMM ops and their peers. Weights are cold."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Case, Shape, require_memory
from genai_ops.bench.timing import Run, rotation

BF16 = torch.bfloat16
EXPERTS = 64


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


def _against_rowwise(shape: Shape, op: Callable[..., Tensor], block_m: int, k_major: bool) -> Case:
    x, w = _operands(shape)
    xq, x_scale = genai_ops.quantize_fp8_block(x, block_m, 128, k_major=k_major)
    wq, w_scale = genai_ops.quantize_fp8_block(w, 128, 128, k_major=k_major)
    ours = _plain(lambda xq, wq: op(xq, wq, x_scale, w_scale), xq, wq)
    return Case(ours, {"f8f8bf16_rowwise": lambda: rowwise(shape).ours}, wq.nbytes)


def blockwise(shape: Shape) -> Case:
    return _against_rowwise(shape, genai_ops.f8f8bf16_blockwise, 128, k_major=True)


def groupwise(shape: Shape) -> Case:
    return _against_rowwise(shape, genai_ops.f8f8bf16_groupwise, 1, k_major=False)


def int8(shape: Shape) -> Case:
    x, w = ((operand * 30).to(torch.int8) for operand in _operands(shape))

    def in_torch(x: Tensor, w: Tensor) -> Tensor:
        return (torch._int_mm(x, w.T) * 0.5).to(BF16)

    ours = _plain(partial(genai_ops.i8i8bf16, scale=0.5), x, w)
    return Case(ours, {"torch._int_mm": lambda: _plain(in_torch, x, w)}, w.nbytes)


def _routings(tokens: int) -> list[Tensor]:
    """The same uneven counts, dealt to the experts in several orders. Popularity is 1 / rank."""
    seeded = torch.Generator().manual_seed(0)
    popularity = 1 / torch.arange(1.0, EXPERTS + 1)
    sizes = torch.multinomial(popularity, tokens, True, generator=seeded).bincount(
        minlength=EXPERTS
    )
    return [sizes[torch.randperm(EXPERTS, generator=seeded)] for _ in range(16)]


def _loop_over_experts(x: Tensor, w: Tensor, sizes: Tensor) -> Tensor:
    groups = enumerate(x.split(sizes.tolist()))
    return torch.cat([F.linear(rows, w[expert]) for expert, rows in groups if len(rows)])


def grouped_stacked(shape: Shape) -> Case:
    """M tokens, routed unevenly to experts of N x K."""
    require_memory(shape, EXPERTS)
    x, expert = _operands(shape)
    w = expert.repeat(EXPERTS, 1, 1)
    (xq, x_scale), (wq, w_scale) = genai_ops.quantize_fp8_row(x), genai_ops.quantize_fp8_row(w)

    def routed(gemm: Callable[[Tensor, Tensor], Tensor], w: Tensor) -> Run:
        weights, routings = rotation(w.clone, w.nbytes), cycle(_routings(shape.m))
        return lambda: gemm(next(weights), next(routings))

    def ours(wq: Tensor, sizes: Tensor) -> Tensor:
        return genai_ops.f8f8bf16_rowwise_grouped_stacked(xq, wq, x_scale, w_scale, sizes)

    def grouped_mm(w: Tensor, sizes: Tensor) -> Tensor:
        return torch._grouped_mm(x, w.mT, sizes.cumsum(0, dtype=torch.int32))

    peers: dict[str, Callable[[], Run]] = {
        "torch._grouped_mm bf16": lambda: routed(grouped_mm, w),
        "a loop of F.linear bf16": lambda: routed(partial(_loop_over_experts, x), w),
    }
    return Case(routed(ours, wq), peers, wq.nbytes)


def call_overhead(shape: Shape) -> Case:
    """Warm operands, for a shape so small that only the way to the kernel counts."""
    x, w = _operands(shape)
    (xq, x_scale), (wq, w_scale) = genai_ops.quantize_fp8_row(x), genai_ops.quantize_fp8_row(w)
    ours = partial(genai_ops.f8f8bf16_rowwise, xq, wq, x_scale, w_scale)
    addmm = partial(torch.addmm, torch.zeros(shape.n), x.float(), w.float().T)
    return Case(ours, {"torch.addmm fp32": lambda: addmm}, wq.nbytes)
