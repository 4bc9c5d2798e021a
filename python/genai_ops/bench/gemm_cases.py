"""The GEMM ops and their peers. Weights are cold."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Case, Run, Shape, Work, relative_error
from genai_ops.bench.devices import Device
from genai_ops.bench.low_bit_peers import eight_bit_peers
from genai_ops.bench.operands import Operands, spread, tiled
from genai_ops.bench.peers import (
    DENSE,
    aiter_block_scaled,
    dense_peers,
    only_dense_peers,
    plain_linear,
)
from genai_ops.nn.linear import linear_type
from genai_ops.weights.recipes import FORMATS

BF16 = torch.bfloat16
EXPERTS, BATCH = 64, 8
MORE_ROWS = "more rows"


def _case(o: Operands, ours: Run, x_size: int = 1, w_size: int = 1) -> Case:
    m, n, k = o.shape
    moved = x_size * m * k + w_size * n * k + 2 * m * n
    arithmetic = "fp8" if x_size == 1 else "float"
    case = Case(ours, dense_peers(o), o.error, w_size * o.groups * n * k, moved, 2 * m * n * k)
    return replace(case, arithmetic=arithmetic, linear=partial(plain_linear, o))


def cold_layer(
    o: Operands, recipe: str, activations: str | None = None
) -> tuple[Callable[..., Tensor], int]:
    """A call of a quantized layer, on its own input unless given another; and the layer's bytes."""
    linear = torch.nn.Linear(o.shape.k, o.shape.n, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(o.w.bf16)
    layer, x = linear_type(recipe).from_float(linear, recipe, activations), o.x.bf16
    size = sum(each.nbytes for each in layer.buffers())
    layers = o.device.rotation(lambda: deepcopy(layer), size)
    return lambda x=x: next(layers)(x), size


def against_more_rows(case: Case, o: Operands) -> Case:
    """The same layer is its own peer, at the next sizes where a kernel or a tile could change."""
    m, x, layer = o.shape.m, o.x.bf16, cast(Callable[[Tensor], Tensor], case.ours)
    peers: dict[str, Any] = {
        f"{MORE_ROWS}: {more}": partial(partial, layer, x[torch.arange(more) % m])
        for more in {m // unit * unit + unit for unit in (1, 6, 16)}
    }
    return replace(case, peers=peers, unchecked=set(peers), linear=None)


def quantized_linear(work: Work, device: Device, recipe: str = "rowwise") -> Case:
    row = FORMATS[recipe]
    o = Operands(work.shape, device, for_any_format=not row.is_fp8)
    case = _case(o, cold_layer(o, recipe)[0], x_size=2)
    case.peers |= eight_bit_peers(o, row.is_fp8)
    if work.against == MORE_ROWS:
        case = against_more_rows(case, o)
    elif work.against == DENSE:
        case.peers = only_dense_peers(o)
    elif work.against.startswith("our"):
        case.peers["our FP8"] = lambda: cold_layer(o, "rowwise")[0]
    dtype = row.activations
    arithmetic = "fp8" if dtype.is_floating_point else f"int{dtype.itemsize * 8}"
    return replace(case, arithmetic=arithmetic if row.quantizes_input else "float")


fp8_linear = quantized_linear  # A released name.


def _rowwise(o: Operands, op: Callable[..., Tensor], w: Tensor) -> Run:
    x, scales = o.x.q, (o.x.scale, o.w.scale)
    return o.cold(lambda w: op(x, w, *scales), w)


def rowwise(work: Work, device: Device) -> Case:
    o = Operands(work.shape, device)
    return _case(o, _rowwise(o, genai_ops.f8f8bf16_rowwise, o.w.q))


def preshuffled(work: Work, device: Device) -> Case:
    o = Operands(work.shape, device)
    shuffled = genai_ops.ck_preshuffle(o.w.q)
    return _case(o, _rowwise(o, genai_ops.f8f8bf16_rowwise_preshuffle, shuffled))


def tensorwise(work: Work, device: Device) -> Case:
    o = Operands(work.shape, device)
    for operand in (o.x, o.w):
        operand.use_one_scale()
    scale = o.x.scale[0] * o.w.scale[0]
    return _case(o, o.cold(lambda w: genai_ops.f8f8bf16(o.x.q, w, scale), o.w.q))


def weight_only(work: Work, device: Device) -> Case:
    o = Operands(work.shape, device)
    ours = o.cold(lambda w: genai_ops.bf16f8bf16_rowwise(o.x.bf16, w, o.w.scale), o.w.q)
    return _case(o, ours, x_size=2)


def dense(work: Work, device: Device) -> Case:
    o = Operands(work.shape, device)
    case = _case(o, o.cold(partial(genai_ops.bf16bf16bf16, o.x.bf16), o.w.bf16), 2, 2)
    peers = {name: build for name, build in case.peers.items() if "bf16" in name}
    return replace(case, peers=peers)


def block_scaled(work: Work, device: Device, by_group: bool) -> Case:
    o = Operands(work.shape, device)
    op = genai_ops.f8f8bf16_groupwise if by_group else genai_ops.f8f8bf16_blockwise
    x_scale, w_scale = o.x.in_blocks(every_row=by_group), o.w.in_blocks(every_row=False)
    peers: dict[str, Callable[[], Run]] = {
        "our f8f8bf16_rowwise": partial(_rowwise, o, genai_ops.f8f8bf16_rowwise, o.w.q)
    }
    if by_group and device.backend == "ck":
        peers["AITER block-scaled"] = partial(aiter_block_scaled, o, x_scale, w_scale)
    if by_group:
        x_scale, w_scale = x_scale.T.contiguous(), w_scale.T.contiguous()
    case = _case(o, o.cold(lambda w: op(o.x.q, w, x_scale, w_scale), o.w.q))
    return replace(case, peers=peers | case.peers)


def int8(work: Work, device: Device) -> Case:
    m, n, k = work.shape
    device.require_memory(4 * n * k + 14 * m * (n + k) + 2 * device.cold_bytes)
    x, w = (
        tiled(lambda rows: torch.randint(-64, 64, (rows, k)).to(device.torch, torch.int8), size)
        for size in (m, n)
    )
    rows, columns = spread(m, 32), spread(n, 131)
    expected = x[rows].double() @ w[columns].double().T / 2

    def cold(gemm: Callable[[Tensor], Tensor]) -> Run:
        weights = device.rotation(w.clone, w.nbytes)
        return lambda: gemm(next(weights))

    return Case(
        cold(lambda w: genai_ops.i8i8bf16(x, w, 0.5)),
        {"torch._int_mm": lambda: cold(lambda w: (torch._int_mm(x, w.T) * 0.5).to(BF16))},
        lambda y: relative_error(y[rows][:, columns], expected),
        w.nbytes,
        x.nbytes + w.nbytes + 2 * m * n,
        2 * m * n * k,
        "int8",
        linear=lambda: plain_linear(Operands(work.shape, device)),
    )


def batched(work: Work, device: Device) -> Case:
    (m, n, k), count = work.shape, work.groups or BATCH
    o = Operands(Shape(count * m, n, k), device, count)
    x, op = o.x.q.view(count, m, k), genai_ops.f8f8bf16_rowwise_batched
    case = _case(o, o.cold(lambda w: op(x, w, o.x.scale, o.w.scale), o.w.q.view(count, n, k)))

    def in_bf16(gemm: Callable[[Tensor, Tensor], object]) -> Run:
        return o.cold(lambda w: gemm(o.x.bf16.view(count, m, k), w), o.w.bf16.view(count, n, k))

    return replace(
        case,
        peers={"torch.bmm bf16": lambda: in_bf16(lambda x, w: x @ w.mT)},
        linear=lambda: in_bf16(lambda x, w: list(map(F.linear, x, w))),
        error=partial(o.error, group_of_row=torch.arange(count * m) // m),
        moved_bytes=case.moved_bytes + (count - 1) * n * k,
    )


def _routings(tokens: int, experts: int) -> list[Tensor]:
    """The same uneven counts, dealt to the experts in several orders. Popularity is 1 / rank."""
    chosen = torch.multinomial(1 / torch.arange(1.0, experts + 1), tokens, True)
    sizes = chosen.bincount(minlength=experts)
    return [sizes[torch.randperm(experts)] for _ in range(16)]


def grouped_stacked(work: Work, device: Device, form: str) -> Case:
    """M tokens, routed unevenly to experts of N x K."""
    (m, n, k), experts = work.shape, work.groups or EXPERTS
    o, routings = Operands(work.shape, device, experts), _routings(m, experts)

    def routed(gemm: Callable[[Tensor, Tensor], Tensor], w: Tensor, as_ends: bool = False) -> Run:
        counts = [each.cumsum(0).int() if as_ends else each for each in routings]
        sizes = cycle([each.to(device.torch) for each in counts])
        return o.cold(lambda w: gemm(w, next(sizes)), w.view(experts, n, k))

    def loop(w: Tensor, sizes: Tensor) -> Tensor:
        groups = enumerate(o.x.bf16.split(sizes.tolist()))
        return torch.cat([F.linear(rows, w[expert]) for expert, rows in groups if len(rows)])

    if form == "bf16":
        ours = routed(partial(genai_ops.bf16bf16bf16_grouped_stacked, o.x.bf16), o.w.bf16)
    elif form == "rowwise":
        op = genai_ops.f8f8bf16_rowwise_grouped_stacked
        ours = routed(lambda w, sizes: op(o.x.q, w, o.x.scale, o.w.scale, sizes), o.w.q)
    else:
        for operand in (o.x, o.w):  # The order of x's scales would follow the routing.
            operand.use_one_scale()
        x_scale = o.x.in_blocks(every_row=True)
        w_scale = o.w.scale[:1].repeat(experts, x_scale.shape[1], -(-n // 128))
        op = genai_ops.f8f8bf16_groupwise_grouped
        ours = routed(lambda w, sizes: op(o.x.q, w, x_scale, w_scale, sizes), o.w.q)
    peers: dict[str, Callable[[], Run]] = {
        "torch._grouped_mm bf16": lambda: routed(
            lambda w, ends: torch._grouped_mm(o.x.bf16, w.mT, ends), o.w.bf16, True
        )
    }
    if device.backend != "cpu" and form == "rowwise":
        scales = o.x.scale, o.w.scale.view(experts, n)

        def scaled(w: Tensor, ends: Tensor) -> Tensor:
            options: Any = {"out_dtype": BF16, "use_fast_accum": True}
            return torch._scaled_grouped_mm(o.x.q, w.mT, *scales, ends, **options)

        peers["torch._scaled_grouped_mm"] = lambda: routed(scaled, o.w.q, True)
    if device.backend == "cpu":  # A GPU would have to wait for the sizes.
        peers["a loop of F.linear bf16"] = lambda: routed(loop, o.w.bf16)
    size = 2 if form == "bf16" else 1
    case = _case(o, ours, size, size)
    return replace(
        case,
        peers=peers,
        linear=peers.get("a loop of F.linear bf16"),
        error=partial(o.error, group_of_row=torch.repeat_interleave(routings[0])),
        moved_bytes=case.moved_bytes + (int(routings[0].count_nonzero()) - 1) * size * n * k,
    )


def call_overhead(work: Work, device: Device) -> Case:
    """Warm operands, for a shape so small that only the way to the kernel counts."""
    o = Operands(work.shape, device)
    ours = partial(genai_ops.f8f8bf16_rowwise, o.x.q, o.w.q, o.x.scale, o.w.scale)
    if device.backend != "cpu":
        scales = o.x.scale[:, None], o.w.scale[None]
        theirs = partial(torch._scaled_mm, o.x.q, o.w.q.T, *scales, out_dtype=BF16)
        peers: dict[str, Callable[[], Run]] = {"torch._scaled_mm": lambda: theirs}
        return replace(_case(o, ours), peers=peers, linear=None, is_warm=True, times_the_host=True)
    addmm = partial(torch.addmm, torch.zeros(work.shape.n), o.x.bf16.float(), o.w.bf16.float().T)
    return replace(_case(o, ours), peers={"torch.addmm fp32": lambda: addmm}, is_warm=True)
