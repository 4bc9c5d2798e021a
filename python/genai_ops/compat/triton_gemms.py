"""The entry points of MSLK's and FBGEMM's Triton GEMMs, with their signatures, on our ops.

Arguments that only choose among Triton's kernels, or allow a less exact sum, change nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops import gemm, grouped, routing
from genai_ops.ops.checks import refuse_shape, require_same_device, require_tensor

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def _result_dtype(caller: str, asked: torch.dtype | None, *allowed: torch.dtype) -> torch.dtype:
    if asked is not None and asked not in allowed:
        choices = " or ".join(map(str, (None, *allowed)))
        raise TypeError(f"{caller}: dot_out_dtype is {asked}, but must be {choices}")
    return asked or torch.bfloat16


def matmul_fp8_row(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    bias: Tensor | None = None,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
    imprecise_acc: bool = False,
    tma_persistent: bool = True,
    no_use_persistent: bool | None = None,
    use_warp_specialization: bool = False,
) -> Tensor:
    """`f8f8bf16_rowwise`, or `f8f8f16_rowwise` for an fp16 `dot_out_dtype`."""
    dtype = _result_dtype("matmul_fp8_row", dot_out_dtype, torch.bfloat16, torch.float16)
    if a_scale is None:
        require_tensor("matmul_fp8_row", "a", a)
        a_scale = a.new_ones(a.shape[:-1], dtype=torch.float32)
    op = gemm.f8f8f16_rowwise if dtype == torch.float16 else gemm.f8f8bf16_rowwise
    return op(a, b, a_scale, b_scale, bias, fp8_fast_accum)


def matmul_fp8_block(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_block_m: int = 256,
    scale_block_n: int = 256,
    scale_block_k: int = 256,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_blockwise`."""
    _result_dtype("matmul_fp8_block", dot_out_dtype, torch.bfloat16)
    blocks = (scale_block_m, scale_block_n, scale_block_k)
    return gemm.f8f8bf16_blockwise(a, b, a_scale, b_scale, *blocks)


def _copied_into(caller: str, output: Tensor | None, y: Tensor) -> Tensor:
    if output is None:
        return y
    require_tensor(caller, "output", output, [y.dtype])
    require_same_device(caller, XQ=y, output=output)
    if output.shape != y.shape:
        refuse_shape(caller, "output", output, f"XQ and WQ give {list(y.shape)}")
    return output.copy_(y)


def matmul_f8f8bf16_groupwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, output: Tensor | None = None
) -> Tensor:
    """`f8f8bf16_groupwise`."""
    y = gemm.f8f8bf16_groupwise(XQ, WQ, x_scale, w_scale)
    return _copied_into("matmul_f8f8bf16_groupwise", output, y)


def matmul_f8f8bf16_groupwise_grouped(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    M_sizes: Tensor,
    output: Tensor | None = None,
) -> Tensor:
    """`f8f8bf16_groupwise_grouped`."""
    y = grouped.f8f8bf16_groupwise_grouped(XQ, WQ, x_scale, w_scale, M_sizes)
    return _copied_into("matmul_f8f8bf16_groupwise_grouped", output, y)


def _by_group(caller: str, w: Tensor, m_sizes: Tensor) -> Tensor:
    """[G · N, K] as [G, N, K]."""
    require_tensor(caller, "w", w)
    require_tensor(caller, "m_sizes", m_sizes)
    if m_sizes.dim() != 1 or m_sizes.shape[0] == 0:
        refuse_shape(caller, "m_sizes", m_sizes, "must be [G], with at least one group")
    groups = m_sizes.shape[0]
    if w.dim() != 2 or w.shape[0] % groups:
        refuse_shape(caller, "w", w, f"must be [G · N, K], where m_sizes gives G = {groups}")
    return w.unflatten(0, (groups, w.shape[0] // groups))


def _scattered(
    caller: str, y: Tensor, m_sizes: Tensor, output: Tensor | None, indices: Tensor | None
) -> Tensor:
    """Adds the groups' rows into `output`, if there is one."""
    if output is None and indices is None:
        return y.to(torch.bfloat16)
    if output is None or indices is None:
        raise ValueError(f"{caller}: give both _output_tensor and _scatter_add_indices, or neither")
    require_tensor(caller, "_output_tensor", output, _FLOATS)
    routing.scatter_add_dense_tokens(output, y.to(output.dtype), indices, m_sizes.sum())
    return output


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    m_sizes: Tensor,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: Tensor | None = None,
    _scatter_add_indices: Tensor | None = None,
) -> Tensor:
    """`(x @ w[g].T + bias[g]) * token_weights` for each group's rows, rounded once to bf16."""
    caller = "grouped_gemm"
    require_tensor(caller, "x", x)
    w = _by_group(caller, w, m_sizes)
    if bias is None and token_weights is None and x.dtype == torch.bfloat16:
        y = grouped.bf16bf16bf16_grouped_stacked(x, w, m_sizes)
    else:
        y = grouped._grouped_gemm_in_fp32(x, w, m_sizes, bias)
    if token_weights is not None:
        require_tensor(caller, "token_weights", token_weights, _FLOATS)
        require_same_device(caller, x=x, token_weights=token_weights)
        if token_weights.shape != x.shape[:1]:
            refuse_shape(caller, "token_weights", token_weights, f"x needs [{x.shape[0]}]")
        y = y * token_weights[:, None]
    return _scattered(caller, y, m_sizes, _output_tensor, _scatter_add_indices)


def grouped_gemm_fp8_rowwise(
    x: Tensor,
    w: Tensor,
    m_sizes: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: Tensor | None = None,
    _scatter_add_indices: Tensor | None = None,
) -> Tensor:
    """`f8f8bf16_rowwise_grouped_stacked`, with `w` as [G · N, K]."""
    caller = "grouped_gemm_fp8_rowwise"
    w = _by_group(caller, w, m_sizes)
    y = grouped._grouped_gemm_fp8_rowwise(x, w, x_scale, w_scale, m_sizes, use_fast_accum)
    return _scattered(caller, y, m_sizes, _output_tensor, _scatter_add_indices)


def grouped_gemm_dgrad(
    x: Tensor, w: Tensor, m_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """`bf16bf16bf16_grouped_grad`."""
    return grouped.bf16bf16bf16_grouped_grad(x, w, m_sizes, out, num_sms)


def grouped_gemm_wgrad(
    x: Tensor,
    w: Tensor,
    m_sizes: Tensor,
    output: Tensor | None = None,
    output_accum: bool = False,
    num_sms: int | None = None,
) -> Tensor:
    """`bf16bf16bf16_grouped_wgrad`."""
    return grouped.bf16bf16bf16_grouped_wgrad(x, w, m_sizes, output, output_accum, num_sms)


def _by_name(*functions: Callable[..., Tensor]) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


_DENSE = _by_name(matmul_fp8_row, matmul_fp8_block)
_GROUPED = _by_name(grouped_gemm, grouped_gemm_fp8_rowwise)
MODULES = {
    "fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm": _DENSE,
    "fbgemm_gpu.experimental.gemm.triton_gemm.grouped_gemm": _GROUPED,
    "mslk.gemm.triton.fp8_gemm": _DENSE,
    "mslk.gemm.triton.fp8_groupwise_gemm": _by_name(matmul_f8f8bf16_groupwise),
    "mslk.gemm.triton.fp8_groupwise_grouped_gemm": _by_name(matmul_f8f8bf16_groupwise_grouped),
    "mslk.gemm.triton.grouped_gemm": _GROUPED | _by_name(grouped_gemm_dgrad, grouped_gemm_wgrad),
}
"""What goes into each of upstream's modules."""

_SCALED = "Tensor a, Tensor b, Tensor{} a_scale, Tensor b_scale"
_PRECISION = "ScalarType? dot_out_dtype=None, bool allow_tf32=True, bool fp8_fast_accum=True"
_ARGUMENTS = {
    "matmul_fp8_row": f"{_SCALED.format('?')}, Tensor? bias=None, {_PRECISION}, "
    "bool imprecise_acc=False, bool tma_persistent=True, bool? no_use_persistent=None, "
    "bool use_warp_specialization=False",
    "matmul_fp8_block": f"{_SCALED.format('')}, int scale_block_m=256, int scale_block_n=256, "
    f"int scale_block_k=256, {_PRECISION}",
}
_library = torch.library.Library("genai_ops", "FRAGMENT")
for _name, _arguments in _ARGUMENTS.items():
    _library.define(f"mslk_{_name}({_arguments}) -> Tensor")
    _library.impl(f"mslk_{_name}", _DENSE[_name], "CompositeImplicitAutograd")
TRITON_OPS = {name: getattr(torch.ops.genai_ops, f"mslk_{name}") for name in _ARGUMENTS}
"""What goes into `torch.ops.triton`."""
