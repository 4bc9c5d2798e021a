"""The project's speed and memory targets, each a ratio to a peer."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from genai_ops.bench import (
    llama_cpp_peer,
    low_bit_peers,
    microscale_cases,
    quantize_cases,
    race_cases,
    shapes,
)
from genai_ops.bench.case import Shape, Work
from genai_ops.bench.cases import default_shapes
from genai_ops.bench.gemm_cases import MORE_ROWS
from genai_ops.bench.peers import DENSE
from genai_ops.runtime.backends import LIBRARIES

_SIDE = 4096
# For each op, the baseline and the least ratio for each M.
_GEMMS = {
    "Fp8Linear-groupwise": ("our", dict.fromkeys((1, 16, 512), 0.92)),
    "f8f8bf16_rowwise": ("", {1: 1.6, 512: 0.9}),
    "bf16bf16bf16": ("F.linear bf16", dict.fromkeys((1, 4, 16, 64, 512), 0.95)),
    "f8f8bf16_blockwise": ("our", dict.fromkeys((1, 16, 512), 0.92)),
    "f8f8bf16_groupwise": ("our", dict.fromkeys((1, 16, 512), 0.92)),
    "i8i8bf16": ("", dict.fromkeys((1, 16, 512), 0.95)),
}
_DRAWS = ("uniform", "zipf")


def _layers(n: int, k: int, threads: int, share: float = 1, label: str = "") -> Iterator[Work]:
    """`share` is how much of each target this shape must reach."""
    rows = [(op, 1, "memory", 0.85) for op in ("Fp8Linear", "QuantizedLinear-int8")]
    least_by_m = {1: 1.8, 4: 1.7, 16: 1.3, 64: 1.1, 512: 1.0}
    rows += [("Fp8Linear", m, "", least) for m, least in least_by_m.items()]
    rows += [("QuantizedLinear-int8", 512, DENSE, 1.6 if torch.cpu._is_vnni_supported() else 1.0)]
    for op, m, against, least in rows:
        target = round(least * share, 3)
        yield Work(op, Shape(m, n, k), threads, against=against, label=label, target=target)


def _llama_layers(thread_counts: list[int]) -> Iterator[Work]:
    for label, (_, n, k), _groups in shapes.preset("llama3-8b", [1]):
        for threads in thread_counts:
            yield from _layers(n, k, threads, 0.9, label)


def _sweep(thread_counts: list[int]) -> Iterator[Work]:
    """No M is over 5% slower than a larger one."""
    ops = "Fp8Linear", "QuantizedLinear-int8", "QuantizedLinear-int4-a8"
    for op, m in product(ops, range(1, 129)):
        yield Work(op, Shape(m, _SIDE, _SIDE), min(thread_counts), against=MORE_ROWS, target=0.95)


def _races(thread_counts: list[int]) -> Iterator[Work]:
    """Cases on the same model follow each other, so it is quantized once."""
    for size, recipe in product(race_cases.MODELS, race_cases.RECIPES):
        rows = [("decoding", llama_cpp_peer.NAME, 1.1), ("prompt", llama_cpp_peer.NAME, 1.5)]
        if recipe == "int8" and torch.cpu._is_vnni_supported():
            rows.append(("prompt", race_cases.BF16, 1.3))
        for task, against, least in rows:
            op = f"{task}-{size}-{recipe}"
            yield Work(op, default_shapes(op)[0], max(thread_counts), against=against, target=least)
        if recipe != "int8":  # Attention is then a larger part.
            op = f"decoding-{size}-{recipe}"
            yield Work(op, Shape(1, 1, 512), max(thread_counts), against=llama_cpp_peer.NAME)


def _gemms(thread_counts: list[int]) -> Iterator[Work]:
    for threads in thread_counts:
        yield from _layers(_SIDE, _SIDE, threads)
        for m in (1, 16, 512):
            yield Work("QuantizedLinear-int8", Shape(m, _SIDE, _SIDE), threads)
        for op, (against, least_by_m) in _GEMMS.items():
            for m, least in least_by_m.items():
                yield Work(op, Shape(m, _SIDE, _SIDE), threads, against=against, target=least)
        yield Work("f8f8bf16_rowwise_grouped_stacked", Shape(48, 1408, 2048), threads, target=2.0)
    yield Work("Fp8Linear", Shape(512, _SIDE, _SIDE), 2, against="one thread", target=1.8)


def _low_bits(thread_counts: list[int]) -> Iterator[Work]:
    """The names that end in -a8 multiply in integers."""
    has_vnni = torch.cpu._is_vnni_supported()
    for threads in thread_counts:
        rows = [("int4-a8", 1, each, least) for each, least in (("our FP8", 1.5), ("memory", 0.7))]
        rows += [
            ("int4-a8", m, low_bit_peers.PREFIX, 1.25 if m > 1 else 1.1) for m in (1, 4, 16, 64)
        ]
        rows += [("int4-a8", 512, DENSE, 1.3 if has_vnni else 1.0)]
        rows += product(
            ("mxfp4-a8", "nvfp4-a8", "mxfp4", "nvfp4"), (1, 16, 512), ["our int4"], [0.85]
        )
        rows += product(["mxfp8"], (1, 16, 512), ["our FP8"], [0.9])
        for name, m, against, least in rows:
            shape = Shape(m, _SIDE, _SIDE)
            yield Work(f"QuantizedLinear-{name}", shape, threads, against=against, target=least)
        for m in (1, 4, 16, 64, 512):
            yield Work(
                "QuantizedLinear-int4",
                Shape(m, _SIDE, _SIDE),
                threads,
                against=low_bit_peers.PREFIX,
            )
        for op in microscale_cases.CASES:
            yield Work(op, Shape(_SIDE // 2, _SIDE, _SIDE), threads)
        yield Work("decoding-int4", default_shapes("decoding")[0], threads)
    yield Work(
        "load-memory-int4", default_shapes("load-memory")[0], max(thread_counts), target=0.77
    )


def _experts(thread_counts: list[int]) -> Iterator[Work]:
    """Those of Qwen3-30B-A3B."""
    work = partial(Work, groups=128, top_k=8)
    least_by_op = {"fused_moe": {1: 2.0, 16: 2.5, 512: 1.3}}
    least_by_op |= {f"fused_moe-{name}-a8": {1: 3.2, 16: 4.0} for name in ("int4", "mxfp4")}
    for threads in thread_counts:
        for op, least_by_m in least_by_op.items():
            for m, least in least_by_m.items():
                yield work(op, Shape(m, 768, 2048), threads, target=least)
            yield work(op, Shape(1, 768, 2048), threads, against="memory", target=0.75)
        for m in (1, 16):
            yield work("fused_moe-int4", Shape(m, 768, 2048), threads)
    yield work("moe-memory", default_shapes("moe-memory")[0], max(thread_counts), target=0.8)


def _quantizers(thread_counts: list[int]) -> Iterator[Work]:
    for op, threads in product(quantize_cases.CASES, thread_counts):
        shape = Shape(_SIDE // 2, _SIDE, _SIDE)
        # It only reads, which any code does at memory's speed.
        if op == "get_fp8_per_tensor_scale":
            yield Work(op, shape, threads, against="memory", target=0.7)
        elif op != "silu_mul":
            yield Work(op, shape, threads, target=2.5 if op == "quantize_fp8_row" else 2.0)


def _models(thread_counts: list[int]) -> Iterator[Work]:
    for op, least in (("call-overhead", 0.25), ("decoding", 1.6)):
        for threads in thread_counts:
            yield Work(op, default_shapes(op)[0], threads, target=least)
    for op, least in (("call-memory", 1.0), ("load-memory", 0.77), ("quantize-memory", 0.77)):
        yield Work(op, default_shapes(op)[0], max(thread_counts), target=least)


def _lookups(thread_counts: list[int]) -> Iterator[Work]:
    """Cases on the same tables follow each other, so those are filled once."""
    loaded: Any = LIBRARIES["cpu"].loaded
    least = 1.0 if getattr(loaded, "target_name", "") == "avx2" else 0.95
    for kind in ("int8", "int4", "fp16", "fp8"):
        for _, shape, _ in shapes.preset("tbe-int4" if kind == "int4" else "tbe", []):
            is_sampled = shape.k in (32, 128, 512)
            for indices, threads in product(_DRAWS, thread_counts):
                tables = f"{shape.n:,} rows, {indices}"
                work = partial(Work, shape=shape, threads=threads, indices=indices)
                pooled, no_bag = f"pooled {kind}, {tables}", f"no bag, {tables}"
                if kind != "fp8":
                    yield work(f"tbe-{kind}", target=least, series=pooled, series_target=1.25)
                    if is_sampled:
                        yield work(f"tbe-{kind}-nobag", series=no_bag, series_target=1.5)
                elif is_sampled:
                    yield work("tbe-fp8", series=pooled, series_target=10)


def _bucketize(thread_counts: list[int]) -> Iterator[Work]:
    least_by_op = {"block_bucketize_sparse_features": 2.0, "populate_bucketized_permute": 1.0}
    sizes = [Shape(512, rows, buckets) for rows in (2000, 500_000) for buckets in (2, 8)]
    for op, least in least_by_op.items():
        work = partial(Work, op, target=least, series=op, series_target=least)
        for shape, indices, threads in product(sizes, _DRAWS, thread_counts):
            yield work(shape, threads, indices=indices)


def _on_a_gpu(_: list[int]) -> Iterator[Work]:
    llama = partial(Work, target=0.95, series="Llama 3 70B", series_target=1.05)
    for label, shape, _groups in shapes.preset("llama3-70b", [1, 16, 128, 1024, 8192]):
        yield llama("f8f8bf16_rowwise", shape, 1, against="torch._scaled_mm", label=label)
    for op, m in product(("f8f8bf16_rowwise", "bf16f8bf16_rowwise"), (1, 16)):
        yield Work(op, Shape(m, 28672, 8192), 1, against="memory", target=0.8)
    yield Work("call-overhead", Shape(16, 64, 128), 1, against="torch._scaled_mm", target=1.0)
    experts = partial(Work, groups=32, against="torch._scaled_grouped_mm", target=1.1)
    for m in (64, 1024, 8192):
        yield experts("f8f8bf16_rowwise_grouped_stacked", Shape(m, 3072, 4096), 1)
    dense: tuple[str, ...] = (
        "Fp8Linear",
        "bf16f8bf16_rowwise",
        "bf16bf16bf16",
        "f8f8bf16_groupwise",
    )
    dense += ("QuantizedLinear-int4", "QuantizedLinear-mxfp4")
    for op, m in product(dense, (1, 128, 8192)):
        yield Work(op, Shape(m, 8192, 8192), 1, against="F.linear bf16")
    for op, m in product(
        ("f8f8bf16_groupwise_grouped", "bf16bf16bf16_grouped_stacked"), (64, 8192)
    ):
        yield Work(op, Shape(m, 3072, 4096), 1, groups=32)
    for op, m in product(("fused_moe", "fused_moe-groupwise", "fused_moe-mxfp4"), (1, 64, 4096)):
        yield Work(op, Shape(m, 768, 2048), 1, groups=128, top_k=8)
    for op in ("tbe-int8", "tbe-int8-nobag"):
        yield Work(op, Shape(4096, 500_000, 128), 1, indices="uniform")


ON_THE_CPU = {
    "gemm": _gemms,
    "llama3": _llama_layers,
    "sweep": _sweep,
    "low-bit": _low_bits,
    "moe": _experts,
    "quantize": _quantizers,
    "model": _models,
    "race": _races,
    "tbe": _lookups,
    "bucketize": _bucketize,
}
SETS = ON_THE_CPU | {"gpu": _on_a_gpu}
