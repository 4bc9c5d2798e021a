"""A problem for each row of the tile tables."""

import inspect
import math
from functools import partial
from itertools import cycle

import pytest
import torch

import genai_ops
from genai_ops._backends import use_kernel
from genai_ops.explaining import mixed_calls
from genai_ops.explaining.calls import LAYERS
from genai_ops.weights.recipes import FORMATS
from simulated import BUILD
from support import BF16, ceil_div, check_op, integers, powers_of_two, rowwise_operands, scales
from tools import tables
from tools.architectures import architectures

MIXED_FAMILIES = ("int4", "fp4", "mxfp4")
LAYERS_OF_8_BITS = {op: recipe for op, recipe in LAYERS.items() if not FORMATS[recipe].is_mixed}
"""test_mixed.py has the others."""
TILES = tables.tiles_of(BUILD)
ck_tiles = partial(tables.ck_tiles, tiles=TILES)
cutlass_tiles = partial(tables.cutlass_tiles, tiles=TILES)
needs_every_tile = pytest.mark.exhaustive if TILES == "ci" else lambda test: test


def _case(architecture, row):
    """A row that this build lacks is named as left out."""
    marks = [pytest.mark.exhaustive] * (row.exhaustive and TILES == "ci")
    return pytest.param(architecture, row, marks=marks)


ROWS = [_case(name, row) for name in architectures("ck") for row in tables.ck_tiles(name)]
HOPPER_ROWS = [_case("sm_90a", row) for row in tables.cutlass_tiles()]


def row_id(value):
    return getattr(value, "name", value)


def architecture_of(backend):
    return backend.rpartition("-")[2]


def forms_of(row):
    """A row also runs its family's grouped ops. Those of blockwise are part of its own form."""
    return [row.family, *[f"{row.family}_grouped"] * (row.family in ("rowwise", "bf16"))]


def ragged(row, steps):
    """M, N and K of two tiles each way, the last as ragged as the row allows."""
    tile_m, tile_n, tile_k = row.tile
    edge = 16 if row.family == "preshuffled" else 11
    return (
        tile_m + 5,
        tile_n + edge,
        steps * tile_k - (32 if row.family == "int4" else 16) * row.any_k,
    )


def takes_odd_steps(row):
    if row.family == "preshuffled":
        return row.tile[0] * row.tile[1] <= 128 * 128
    return row.any_k or not row.pipeline.endswith("v2")


def check_instance(row, stored="guarded"):
    """On an even and an odd count of steps of K."""
    for steps, form in zip((4, 5 if takes_odd_steps(row) else 6), cycle(forms_of(row))):
        with use_kernel(row.name):
            check_family(form, *ragged(row, steps), stored)


def larger_than_the_device(row, units):
    """M, N and K of over twice as many tiles as a device has units, so that blocks take turns."""
    tile_m, tile_n, tile_k = row.tile
    down = math.isqrt(2 * units) + 1
    across = 2 * units // down + 1
    edge = 16 if row.family == "preshuffled" else 24
    return down * tile_m + 5, across * tile_n + edge, max(8 * tile_k, 512)


def mixed_call(family, m, n, k):
    """An op and its arguments. A tile needs whole 16 bytes, so K is cut to a multiple of 32."""
    k = max(k - k % 32, 32)
    w = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    if family == "int4":
        scale, zero = powers_of_two(k // 32, n).clamp(0.5, 2), integers(k // 32, n, dtype=BF16)
        return "bf16i4bf16_rowwise", integers(m, k, dtype=BF16), w.view(torch.int8), scale, zero
    block = 16 if family == "fp4" else 32
    x = torch.randint(256, (m, k // 2), dtype=torch.uint8)
    exponents = (torch.randint(126, 129, (rows, k // block), dtype=torch.uint8) for rows in (m, n))
    return "f4f4bf16", x, w, *map(genai_ops.to_blocked, exponents), None, None, block


def check_family(family, m, n, k, stored="guarded", check_op=check_op):
    if family in MIXED_FAMILIES:
        return check_op(*mixed_call(family, m, n, k), stored=[stored])
    bias = torch.randn(n)
    own = genai_ops.default_fp8(bias.device)
    x, w, x_scale, w_scale = rowwise_operands(m, n, k, own, own)
    # More tiles than the simulator has compute units, and some rows that no group uses.
    sizes = torch.tensor([m, 0, 1, m - 7])
    stacked, experts = integers(2 * m, k, dtype=own), integers(4, n, k, dtype=own)

    def check(op, *arguments):
        check_op(op, *arguments, stored=[stored])

    if family == "rowwise":
        check("f8f8bf16_rowwise", x, w, x_scale, w_scale, bias)
    elif family == "preshuffled":
        check("f8f8f16_rowwise_preshuffle", x, genai_ops.ck_preshuffle(w), x_scale, w_scale, bias)
    elif family == "weight_only":
        check("bf16f8bf16_rowwise", x.to(BF16), w, w_scale, bias)
    elif family == "bf16":
        check("bf16bf16bf16", x.to(BF16), w.to(BF16), bias)
    elif family == "int8":
        check("i8i8bf16", *(torch.randint(-128, 128, t.shape).to(torch.int8) for t in (x, w)), 0.37)
    elif family == "rowwise_grouped":
        check(
            "f8f8bf16_rowwise_grouped_stacked", stacked, experts, scales(2 * m), scales(4, n), sizes
        )
    elif family == "bf16_grouped":
        check("bf16bf16bf16_grouped_stacked", stacked.to(BF16), experts.to(BF16), sizes)
    elif family == "f32":
        blocks = powers_of_two(m, ceil_div(k, 64)), powers_of_two(ceil_div(n, 5), ceil_div(k, 64))
        check("f8f8bf16_blockwise", x, w, *blocks, 1, 5, 64)
    else:
        assert family == "blockwise"
        along, down = ceil_div(k, 128), ceil_div(n, 128)
        check("f8f8bf16_groupwise", x, w, powers_of_two(along, m), powers_of_two(along, down))
        blocks = powers_of_two(2 * m, along), powers_of_two(4, along, down)
        check("f8f8bf16_groupwise_grouped", stacked, experts, *blocks, sizes)


def empty(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype or genai_ops.default_fp8())


def call(family, m, n, k, g=8, **options):
    """On tensors that are never touched, for `only_recording`."""
    x, w, f32 = empty(m, k), empty(n, k), torch.float32
    row_scales, sizes = (empty(m, dtype=f32), empty(n, dtype=f32)), torch.full((g,), m)
    if family == "rowwise":
        genai_ops.f8f8bf16_rowwise(x, w, *row_scales, empty(n, dtype=f32), **options)
    elif family == "preshuffled":
        genai_ops.f8f8f16_rowwise_preshuffle(x, w, *row_scales)
    elif family == "blockwise":
        blocks = empty(m, k // 128, dtype=f32), empty(n // 128, k // 128, dtype=f32)
        genai_ops.f8f8bf16_blockwise(x, w, *blocks, block_m=1)
    elif family == "weight_only":
        genai_ops.bf16f8bf16_rowwise(empty(m, k, dtype=BF16), w, row_scales[1])
    elif family == "bf16":
        genai_ops.bf16bf16bf16(empty(m, k, dtype=BF16), empty(n, k, dtype=BF16))
    elif family == "int8":
        genai_ops.i8i8bf16(empty(m, k, dtype=torch.int8), empty(n, k, dtype=torch.int8), 1.0)
    elif family in MIXED_FAMILIES:
        op = "bf16i4bf16_rowwise" if family == "int4" else "f4f4bf16"
        usual = mixed_calls.usual_arguments(op, m, n, k, g, x.dtype)
        names = inspect.signature(getattr(genai_ops, op)).parameters.keys() & usual.keys()
        getattr(genai_ops, op)(
            **{name: torch.empty_like(usual[name], device="cpu") for name in names}
        )
    elif family == "rowwise_grouped":
        group_scales = empty(g * m, dtype=f32), empty(g, n, dtype=f32)
        genai_ops.f8f8bf16_rowwise_grouped_stacked(
            empty(g * m, k), empty(g, n, k), *group_scales, sizes
        )
    elif family == "blockwise_grouped":
        blocks = empty(g * m, k // 128, dtype=f32), empty(g, k // 128, n // 128, dtype=f32)
        genai_ops.f8f8bf16_groupwise_grouped(empty(g * m, k), empty(g, n, k), *blocks, sizes)
    else:
        genai_ops.bf16bf16bf16_grouped_stacked(
            empty(g * m, k, dtype=BF16), empty(g, n, k, dtype=BF16), sizes
        )
