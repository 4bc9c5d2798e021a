"""The 4-bit and MX layers and GEMM ops. Weights are cold."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Case, NotMeasured, Run, Shape, Work
from genai_ops.bench.devices import Device
from genai_ops.bench.gemm_cases import BATCH, MORE_ROWS, against_more_rows, cold_layer
from genai_ops.bench.low_bit_peers import four_bit_peers
from genai_ops.bench.operands import Operands
from genai_ops.bench.peers import DENSE, dense_peers, only_dense_peers, plain_linear
from genai_ops.ops.registry import FUNCTIONS
from genai_ops.weights.recipes import FORMATS

_TOLERANCE = 0.02  # An input in int8 is not exact.


def _operands(shape: Shape, device: Device, groups: int = 1, bits: int = 4) -> Operands:
    if shape.k % 32:
        raise NotMeasured(f"K is {shape.k}, but must be a multiple of 32")
    return Operands(shape, device, groups, in_4_bits=bits == 4)


def _case(o: Operands, ours: Run, weight_bytes: int, peers: dict[str, Callable[[], Run]]) -> Case:
    m, n, k = o.shape
    moved = weight_bytes + 2 * m * (n + k)
    case = Case(ours, peers, o.error, weight_bytes, moved, 2 * m * n * k, tolerance=_TOLERANCE)
    return replace(case, linear=partial(plain_linear, o))


def layer(work: Work, device: Device, recipe: str, activations: str | None = None) -> Case:
    o = _operands(work.shape, device, bits=FORMATS[recipe].bits)
    peers = dense_peers(o) | (four_bit_peers(o) if FORMATS[recipe].bits == 4 else {})
    if work.against == DENSE:
        peers = only_dense_peers(o)
    elif work.against.startswith("our"):
        peers["our FP8"] = lambda: cold_layer(o, "rowwise", None)[0]
        peers["our int4"] = lambda: cold_layer(o, "int4", activations)[0]
    case = _case(o, *cold_layer(o, recipe, activations), peers)
    if work.against == MORE_ROWS:
        case = against_more_rows(case, o)
    return replace(case, arithmetic="int8" if activations else "float")


def _int4(w: Tensor, op: str) -> list[Tensor]:
    """What the op takes of each matrix of [G, N, K], stacked."""

    def of(matrix: Tensor) -> list[Tensor]:
        group = math.gcd(matrix.shape[1], 128)
        if "shuffled" not in op:
            codes, scale = genai_ops.int4_row_quantize(matrix, group)
            return [
                genai_ops.pack_int4(codes),
                scale.bfloat16(),
                torch.zeros_like(scale).bfloat16(),
            ]
        kind = "fp8" if op.startswith("f8") else "bf16"
        codes, scales = genai_ops.quantize_int4_preshuffle(matrix, group, kind, use_zp=False)
        return [codes, *(reversed(scales) if kind == "fp8" else scales)]

    return _stacked(list(map(of, w)))


def _microscaled(x: Tensor, kind: str) -> list[Tensor]:
    """The codes of [M, K] as bytes or FP8, and their flat blocked scales."""
    if kind == "mx8":
        scale, codes = genai_ops.to_mxfp8(x)
        return [codes, genai_ops.to_blocked(scale).flatten().view(torch.uint8)]
    six = x.new_full((1,), 6, dtype=torch.float32)  # As a global scale, it makes the others exact.
    both = (
        genai_ops.triton_quantize_nvfp4(x, six)
        if kind == "nv4"
        else genai_ops.triton_quantize_mx4(x)
    )
    return [both[0].view(torch.uint8), both[1].flatten().view(torch.uint8)]


def _stacked(matrices: list[list[Tensor]]) -> list[Tensor]:
    return [torch.stack(each) for each in zip(*matrices, strict=True)]


def gemm(work: Work, device: Device, op: str, is_nvfp4: bool = False) -> Case:
    """A batch has M rows for each matrix. Groups share M rows evenly."""
    (m, n, k), is_batch, is_grouped = work.shape, "batched" in op, "grouped" in op
    groups = work.groups or BATCH if is_batch or is_grouped else 1
    o = _operands(Shape(m * groups if is_batch else m, n, k), device, groups)
    sizes = (o.shape.m + torch.arange(groups - 1, -1, -1)) // groups
    x, w, function = o.x.bf16, o.w.bf16.view(groups, n, k), getattr(genai_ops, op)
    counts = sizes.cumsum(0).int() if op.endswith("_mm") else sizes
    rest: list[Any] = [counts.to(device.torch)] * is_grouped
    options = (
        {"global_scale": x.new_full((groups,), 1 / 36, dtype=torch.float32)} if is_nvfp4 else {}
    )
    inputs: tuple[Tensor, ...]
    if "i4" in op:
        weight = _int4(w, op)
        inputs = genai_ops.quantize_fp8_row(x) if op.startswith("f8") else (x,)
        inputs = (x.view(groups, m, k),) if is_batch else inputs
    else:
        x_kind = "nv4" if is_nvfp4 else "mx8" if op.startswith("mx8") else "mx4"
        w_kind = "mx4" if op.startswith("mx8mx4") else x_kind
        weight = _stacked([_microscaled(each, w_kind) for each in w])
        parts = [_microscaled(rows, x_kind) for rows in x.split(sizes.tolist())]
        inputs = tuple(torch.cat(each) for each in zip(*parts, strict=True))
    weight = weight if is_batch or is_grouped else [each[0] for each in weight]
    size = sum(each.nbytes for each in weight)
    copies = device.rotation(lambda: [each.clone() for each in weight], size)

    def ours() -> Tensor:
        codes, *scales = next(copies)
        codes = codes.mT if op.endswith("_mm") else codes
        return function(inputs[0], codes, *inputs[1:], *scales, *rest, **options)

    if not is_batch and not is_grouped:
        return _case(o, ours, size, dense_peers(o) | four_bit_peers(o))
    ends = sizes.cumsum(0).int().to(device.torch)
    grouped = partial(o.cold, lambda w: torch._grouped_mm(x, w.mT, ends), w)
    used = size * int(sizes.count_nonzero()) // groups
    case = _case(o, ours, used, {"torch._grouped_mm bf16": grouped})
    error = partial(o.error, group_of_row=torch.repeat_interleave(sizes))
    return replace(case, error=error, linear=None)


_GEMMS: dict[str, Callable[[Work, Device], Case]] = {
    name: partial(gemm, op=name)
    for name in FUNCTIONS
    if name.startswith(("bf16i4", "f8i4", "f4f4", "mx8mx"))
} | {"f4f4bf16-nvfp4": partial(gemm, op="f4f4bf16", is_nvfp4=True)}
GROUPED = {name: case for name, case in _GEMMS.items() if "batched" in name or "grouped" in name}
CASES: dict[str, Callable[[Work, Device], Case]] = {
    f"QuantizedLinear-{recipe}{suffix}": partial(layer, recipe=recipe, activations=activations)
    for recipe, row in FORMATS.items()
    for suffix, activations in (("", None), ("-a8", "int8"))
    if row.is_mixed and (row.bits == 4 or not activations)
}
CASES |= _GEMMS
