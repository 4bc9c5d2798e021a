"""Makes an op's usual arguments for (M, N, K), as meta tensors, from its parameters' names."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from genai_ops import ops
from genai_ops.explaining import mixed_calls, moe_calls, routing_calls
from genai_ops.ops.codes import to_panels
from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.linear import _quantized_linear, layer_name
from genai_ops.ops.lookup import _tbe_lookup
from genai_ops.ops.mixed_linear import _mixed_linear
from genai_ops.ops.registry import FUNCTIONS
from genai_ops.runtime import core
from genai_ops.weights.recipes import BLOCK, FORMATS, check_activations, scale_shape, why_unfit

BF16, I32 = torch.bfloat16, torch.int32
INDICES_IN_A_BAG = 20
LAYERS = {
    ("QuantizedLinear" if row.is_mixed else layer_name(row.element))
    + f"-{recipe}" * (recipe != "rowwise"): recipe
    for recipe, row in FORMATS.items()
}
Arguments = dict[str, Any]


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    groups: int


def names() -> list[str]:
    with_kernels = [name for name in FUNCTIONS if hasattr(core.explained, name)]
    return [*LAYERS, *moe_calls.MOE_LAYERS, *with_kernels, *mixed_calls.QUANTIZERS, "tbe"]


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _layer(recipe: str, sizes: Sizes, backend: Any) -> Arguments:
    (m, n, k, _), row = sizes, FORMATS[recipe]
    layout = backend.layout_for(row.element, k, row.has_fp8_rows, row.is_mixed)
    if reason := why_unfit(recipe, k):
        raise ValueError(f"explain: {reason}")
    shape, dtype = core.packed_form(layout, n, k * row.bits // 8, row.element)
    scale = _empty(*scale_shape(recipe, n, k), dtype=row.scale)
    scales: Arguments = {"weight_scale": scale}
    if row.is_mixed:
        factor = _empty(1) if row.tensor_scale else None
        scales = {"weight_scale": to_panels(scale), "zero_point": None, "factor": factor}
    return {
        "input": _empty(m, k, dtype=BF16),
        "weight": _empty(*shape, dtype=dtype),
        **scales,
        "bias": None,
        "out_features": n,
        "in_features": k,
        "recipe": recipe,
        "layout": layout,
    }


def _mixed_layer(activations: str | None = None, **arguments: Any) -> Tensor:
    check_activations("explain", arguments["recipe"], activations)
    return _mixed_linear(**arguments, in_int8=activations == "int8")


def _lookup(sizes: Sizes) -> Arguments:
    """Pooled, from one INT8 table."""
    bags, rows, dim, _ = sizes
    row_bytes = -(-(4 + dim) // 16) * 16
    return {
        "weights": _empty(rows * row_bytes, dtype=torch.uint8),
        "index_remapping": _empty(0, dtype=I32),
        "indices": _empty(bags * INDICES_IN_A_BAG, dtype=I32),
        "offsets": _empty(bags + 1, dtype=I32),
        "per_sample_weights": None,
        "bounds_check_warning": _empty(1, dtype=torch.int64),
        "layout": [0, rows, row_bytes, dim, 2, 0, -1],
        "names": ["table"],
        "pooling_mode": 0,
        "bounds_check_mode": 1,
        "output_dtype": torch.float16,
        "fp8_exponent_bits": 4,
        "fp8_exponent_bias": 7,
    }


def _bucketize(sizes: Sizes) -> Arguments:
    """M bags, into K buckets."""
    indices = _empty(sizes.m * INDICES_IN_A_BAG, dtype=I32)
    return {
        "lengths": _empty(sizes.m, dtype=I32),
        "indices": indices,
        "bucketize_pos": False,
        "sequence": False,
        "block_sizes": _empty(1, dtype=I32),
        "my_size": sizes.k,
        "bucketized_lengths": _empty(sizes.m * sizes.k, dtype=I32),
        "bucket_mapping": indices,
    }


def _dense(op: str, needed: list[str], sizes: Sizes, fp8: torch.dtype) -> Arguments:
    m, n, k, groups = sizes
    is_batch = op.endswith("batched") or "zero_start_index_M" in needed
    has_groups = is_batch or "M_sizes" in needed or "offsets" in needed
    x, w = (*[groups] * is_batch, m, k), (*[groups] * has_groups, n, k)
    scales: tuple[tuple[int, ...], ...] = x[:-1], w[:-1]
    down, along = count_blocks(BLOCK, n, k)
    if "blockwise" in op:
        scales = count_blocks(BLOCK, m, k), (down, along)
    elif "groupwise" in op:
        scales = (along, m), (*w[:-2], along, down)
    elif op == "dequantize_fp8_block":
        scales = count_blocks((256, 256), m, k), ()
    elif op.endswith("wgrad"):
        x, w = (m, n), (m, k)
    codes = torch.int8 if op.startswith("i8") else fp8
    return {
        **{name: _empty(*x, dtype=BF16) for name in ("X", "a", "x", "input", "x0", "x1")},
        **{name: _empty(*x, dtype=codes) for name in ("XQ", "xq")},
        **{
            name: _empty(groups, dtype=I32) for name in ("M_sizes", "zero_start_index_M", "offsets")
        },
        "W": _empty(*w, dtype=BF16),
        "WQ": _empty(*w, dtype=codes),
        "x_scale": _empty(*scales[0]),
        "w_scale": _empty(*scales[1]),
        "scale": _empty(),
        "output": _empty(m, n, dtype=BF16),
    }


def usual_call(op: str, sizes: Sizes, backend: Any) -> tuple[Callable[..., Any], Arguments]:
    """A function, and its required arguments."""
    function: Callable[..., Any]
    if op in LAYERS:
        function = _mixed_layer if FORMATS[LAYERS[op]].is_mixed else _quantized_linear
        return function, _layer(LAYERS[op], sizes, backend)
    if op in moe_calls.MOE_LAYERS:
        return moe_calls.layer(op, sizes, backend), {}
    if op == "tbe":
        return _tbe_lookup, _lookup(sizes)
    function = getattr(ops, op)
    parameters = inspect.signature(function).parameters
    needed = [name for name, each in parameters.items() if each.default is each.empty]
    if op in mixed_calls.OPS:
        known = mixed_calls.usual_arguments(op, *sizes, backend.fp8)
        return function, {name: known[name] for name in needed}
    if op in routing_calls.OPS:
        known = routing_calls.usual_arguments(op, sizes.m, sizes.k, sizes.groups)
        return function, {name: known[name] for name in needed}
    if "Sequence" in str(parameters[needed[0]]):
        rows = ((sizes.m + group) // sizes.groups for group in range(sizes.groups))
        each = [_dense(op, needed, sizes._replace(m=m), backend.fp8) for m in rows]
        return function, {name: [group[name] for group in each] for name in needed}
    known = _bucketize(sizes) if "lengths" in needed else _dense(op, needed, sizes, backend.fp8)
    known |= {name: 1.0 for name in needed if parameters[name].annotation is float}
    return function, {name: known[name] for name in needed if name in known}
