"""Every case, by the name that `genai-ops bench --op` takes."""

from collections.abc import Callable
from functools import partial

from genai_ops.bench import (
    gemm_cases,
    low_bit_cases,
    microscale_cases,
    model_cases,
    moe_cases,
    quantize_cases,
    race_cases,
    sparse_cases,
)
from genai_ops.bench.case import Case, Shape, Work
from genai_ops.bench.devices import Device
from genai_ops.explaining.calls import LAYERS

GROUPED: dict[str, Callable[[Work, Device], Case]] = {
    "f8f8bf16_rowwise_batched": gemm_cases.batched,
    "f8f8bf16_rowwise_grouped_stacked": partial(gemm_cases.grouped_stacked, form="rowwise"),
    "f8f8bf16_groupwise_grouped": partial(gemm_cases.grouped_stacked, form="groupwise"),
    "bf16bf16bf16_grouped_stacked": partial(gemm_cases.grouped_stacked, form="bf16"),
    **low_bit_cases.GROUPED,
}
MOE = moe_cases.CASES | {"moe-memory": model_cases.memory_of_experts}
SPARSE = sparse_cases.LOOKUPS | sparse_cases.BUCKETIZE
CASES: dict[str, Callable[[Work, Device], Case]] = {
    **{
        name: partial(gemm_cases.quantized_linear, recipe=recipe) for name, recipe in LAYERS.items()
    },
    "f8f8bf16_rowwise": gemm_cases.rowwise,
    "f8f8bf16_rowwise_preshuffle": gemm_cases.preshuffled,
    "f8f8bf16": gemm_cases.tensorwise,
    "bf16f8bf16_rowwise": gemm_cases.weight_only,
    "bf16bf16bf16": gemm_cases.dense,
    "f8f8bf16_blockwise": partial(gemm_cases.block_scaled, by_group=False),
    "f8f8bf16_groupwise": partial(gemm_cases.block_scaled, by_group=True),
    "i8i8bf16": gemm_cases.int8,
    **low_bit_cases.CASES,
    **GROUPED,
    **MOE,
    **quantize_cases.CASES,
    **microscale_cases.CASES,
    **SPARSE,
    "call-overhead": gemm_cases.call_overhead,
    "call-memory": model_cases.memory_of_a_call,
    "load-memory": model_cases.memory_of_loading,
    "load-memory-int4": partial(model_cases.memory_of_loading, recipe="int4"),
    "quantize-memory": model_cases.memory_of_quantizing,
    "decoding": model_cases.decoding,
    "decoding-int4": partial(model_cases.decoding, recipe="int4", activations="int8"),
    **race_cases.CASES,
}


def default_shapes(op: str) -> list[Shape]:
    if op in sparse_cases.LOOKUPS:
        return [Shape(512, rows, dim) for rows in (2000, 500_000) for dim in (32, 128)]
    if op in sparse_cases.BUCKETIZE:
        return [Shape(512, 500_000, buckets) for buckets in (2, 8, 64)]
    if op in GROUPED:
        return [Shape(m, 1408, 2048) for m in (8, 48, 512)]
    if op in moe_cases.CASES:
        return [Shape(m, 768, 2048) for m in (1, 16, 512)]
    if op in race_cases.CASES:
        return [Shape(1, 1, 48 if op.startswith("decoding") else 512)]
    only = {
        "moe-memory": Shape(2048, 768, 2048),
        "call-overhead": Shape(1, 64, 64),
        "call-memory": Shape(512, 16384, 4096),
        "load-memory": Shape(1, 1, 8),
        "quantize-memory": Shape(1, 1, 8),
        "decoding": Shape(1, 1, 48),
    }
    op = op.removesuffix("-int4")
    return [only[op]] if op in only else [Shape(m, 4096, 4096) for m in (1, 4, 16, 64, 512)]
