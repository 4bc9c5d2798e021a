"""Other libraries' GEMMs. To add one, write a function that returns its call, and mark it `@peer`.

One that raises is listed as absent, with the reason.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops.bench.case import LINEAR, NotMeasured, Run
from genai_ops.bench.operands import Operands

Builder = Callable[[Operands], Run]
_PEERS: list[tuple[str, tuple[str, ...], Builder]] = []
DENSE = "dense"
"""As a work's `against`, it leaves only the peers that multiply floats."""
ON_REQUEST = {"torch.compile bf16": "it compiles for each shape; ask for it with --peers"}


def peer(name: str, *backends: str) -> Callable[[Builder], Builder]:
    """For those back ends, or for all."""

    def add(build: Builder) -> Builder:
        _PEERS.append((name, backends, build))
        return build

    return add


def dense_peers(o: Operands) -> dict[str, Callable[[], Run]]:
    return {
        name: partial(build, o)
        for name, backends, build in _PEERS
        if o.device.backend in backends or not backends
    }


def only_dense_peers(o: Operands) -> dict[str, Callable[[], Run]]:
    return {f"{DENSE} {name}": build for name, build in dense_peers(o).items()}


def library(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or "?"):
            raise
        raise NotMeasured(f"it is not installed; run `pip install {package}`") from None


@peer(LINEAR)
def plain_linear(o: Operands) -> Run:
    return o.cold(partial(F.linear, o.x.bf16), o.w.bf16)


@peer("F.linear fp32", "cpu")
def _linear_fp32(o: Operands) -> Run:
    return o.cold(partial(F.linear, o.x.bf16.float()), o.w.bf16.float())


def _prepacked(dtype: torch.dtype, o: Operands) -> Run:
    onednn, x, w = torch.ops.mkldnn, o.x.bf16.to(dtype), o.w.bf16.to(dtype)
    weights = o.device.rotation(lambda: onednn._reorder_linear_weight(w, len(x)), w.nbytes)
    return lambda: onednn._linear_pointwise.default(x, next(weights), None, "none", [], "")


peer("oneDNN bf16", "cpu")(partial(_prepacked, torch.bfloat16))
peer("oneDNN fp32", "cpu")(partial(_prepacked, torch.float32))


@peer("torch._scaled_mm")
def _scaled_mm(o: Operands) -> Run:
    x, scales = o.x.q, (o.x.scale[:, None], o.w.scale[None])
    options: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": x.is_cuda}
    return o.cold(lambda w: torch._scaled_mm(x, w.T, *scales, **options), o.w.q)


@peer("torch.compile bf16")
def _compiled(o: Operands) -> Run:
    torch.compiler.reset()
    linear = torch.compile(
        F.linear, mode="max-autotune-no-cudagraphs", fullgraph=True, dynamic=False
    )
    return o.cold(partial(linear, o.x.bf16), o.w.bf16)


@peer("zentorch bf16", "cpu")
def _zentorch(o: Operands) -> Run:
    library("zentorch", "zentorch")
    return o.cold(partial(torch.ops.zentorch.zentorch_linear_unary, o.x.bf16), o.w.bf16)


def _upstream(module: str, package: str, namespace: str, o: Operands) -> Run:
    library(module, package)
    rowwise = getattr(torch.ops, namespace).f8f8bf16_rowwise
    return o.cold(lambda w: rowwise(o.x.q, w, o.x.scale, o.w.scale), o.w.q)


peer("FBGEMM", "ck", "cutlass")(
    partial(_upstream, "fbgemm_gpu.experimental.gen_ai", "fbgemm-gpu-genai", "fbgemm")
)
peer("MSLK", "ck", "cutlass")(partial(_upstream, "mslk.gemm", "mslk", "mslk"))


@peer("AITER", "ck")
def _aiter(o: Operands) -> Run:
    gemm, scales = library("aiter", "amd-aiter").gemm_a8w8, (o.x.scale[:, None], o.w.scale[:, None])
    return o.cold(lambda w: gemm(o.x.q, w, *scales, None, torch.bfloat16), o.w.q)


@peer("AITER preshuffled", "ck")
def _aiter_preshuffled(o: Operands) -> Run:
    gemm = library("aiter", "amd-aiter").gemm_a8w8_bpreshuffle
    shuffled = library("aiter.ops.shuffle", "amd-aiter").shuffle_weight(o.w.q, (16, 16))
    scales = o.x.scale[:, None], o.w.scale[:, None]
    return o.cold(lambda w: gemm(o.x.q, w, *scales, None, torch.bfloat16), shuffled)


def aiter_block_scaled(o: Operands, x_scale: Tensor, w_scale: Tensor) -> Run:
    """The scales are [M, K / 128] and [N / 128, K / 128]."""
    gemm = library("aiter", "amd-aiter").gemm_a8w8_blockscale
    return o.cold(lambda w: gemm(o.x.q, w, x_scale, w_scale, torch.bfloat16), o.w.q)
