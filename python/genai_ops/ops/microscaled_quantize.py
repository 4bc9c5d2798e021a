"""The MXFP4, MXFP8 and NVFP4 quantizers, with MSLK's names and its layouts for CUDA.

An input is bf16, fp16 or fp32, and its K fills whole blocks. A block that holds a NaN or an
infinity gets a NaN scale. None of these waits for the device.
"""

from enum import IntEnum

import torch
from torch import Tensor

from genai_ops.ops.blocked_scales import padded_shape, to_blocked
from genai_ops.ops.checks import (
    refuse_shape,
    require_integer,
    require_multiple,
    require_same_device,
    require_tensor,
)
from genai_ops.ops.codes import e2m1_codes, joined_nibbles, scale_values
from genai_ops.ops.mixed_linear import E4M3_SCALES, EVEN, RCEIL, _microscale
from genai_ops.ops.storage_types import E8M0, FP4_PAIRS, viewed
from genai_ops.runtime import core
from genai_ops.runtime.arrays import takes_arrays
from genai_ops.runtime.dtypes import FLOAT_DTYPES

MX_BLOCK, NV_BLOCK = 32, 16
_E4M3 = torch.float8_e4m3fn
_SMALLEST_E4M3, _LARGEST_E4M3 = 2.0**-9, 448.0
_LARGEST_NVFP4 = 6 * _LARGEST_E4M3
_LARGEST_GLOBAL_SCALE = 2.0**100  # Divided by the smallest block scale, it is still finite.


class RoundingMode(IntEnum):
    """How an MXFP4 block's largest magnitude is rounded to a power of two: four times its scale."""

    nearest = 0
    """To the nearest in the logarithm."""
    floor = 1
    """Down: the OCP's rule. It may clip the largest element."""
    even = 2
    """Up if it is above 1.75 times a power of two, and otherwise down."""
    stochastic = 3
    """At random, as the elements then are too."""
    ceil = 4
    """Up. It never clips."""


def _mxfp4(
    caller: str,
    name: str,
    x: Tensor,
    group_size: int,
    rounding_mode: int,
    seed: int | None,
    m_sizes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require_tensor(caller, name, x)
    require_integer(caller, "group_size", group_size)
    if group_size not in (MX_BLOCK, NV_BLOCK):
        raise ValueError(f"{caller}: group_size is {group_size}, but must be 32 or 16")
    require_integer(caller, "rounding_mode", rounding_mode)
    mode, key = int(rounding_mode), None
    if not 0 <= mode <= RoundingMode.ceil.value:
        raise ValueError(f"{caller}: rounding_mode is {mode}, but must be a RoundingMode, 0 to 4")
    if seed is not None:
        require_integer(caller, "seed", seed)
    if mode == RoundingMode.stochastic.value and seed is None:
        key = torch.randint(2**32, (), device=x.device)
    elif mode == RoundingMode.stochastic.value and seed is not None:
        key = torch.full((), seed % 2**32, dtype=torch.int64, device=x.device)
    codes, scale = _microscale(x, True, group_size, mode, True, None, m_sizes, key, caller, name)
    return codes, scale.view(torch.int8).flatten()


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


@takes_arrays
def triton_quantize_mx4(
    input: Tensor, *, rounding_mode: RoundingMode | int = RoundingMode.ceil, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    """Quantizes [..., K] to MXFP4. Returns uint8 [..., K / 2], and flat blocked e8m0 in int8.

    Stochastic rounding follows the low 32 bits of `seed`, or `torch.manual_seed` without one.
    """
    return _mxfp4("triton_quantize_mx4", "input", input, MX_BLOCK, rounding_mode, seed)


@takes_arrays
def triton_quantize_mx4_unpack(
    input: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`triton_quantize_mx4` in blocks of 32 or 16. Its codes are packed too, despite its name.

    `ebits` and `mbits` must be e2m1's. `stochastic_casting` overrides `rounding_mode`.
    """
    caller = "triton_quantize_mx4_unpack"
    if (ebits, mbits) != (2, 1):
        raise ValueError(f"{caller}: ebits and mbits are {ebits} and {mbits}, but must be 2 and 1")
    mode = RoundingMode.stochastic if stochastic_casting else rounding_mode
    return _mxfp4(caller, "input", input, group_size, mode, seed)


@takes_arrays
def quantize_mx4_stacked(
    m_sizes: Tensor,
    x: Tensor,
    group_size: int = 32,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`triton_quantize_mx4_unpack` for the next `m_sizes[g]` rows of [ΣM, K], for each group.

    Each group's scales are blocked alone, and joined in a tensor with room for ΣM + 127 · G rows.
    The rest of that is zeros, as are the codes of any rows past the last group.
    """
    caller = "quantize_mx4_stacked"
    require_tensor(caller, "m_sizes", m_sizes)
    codes, scale = _mxfp4(caller, "x", x, group_size, rounding_mode, seed, m_sizes)
    return _as_rows(codes), scale


def _with_powers_of_two(caller: str, x: Tensor, g: Tensor | None) -> tuple[Tensor, Tensor]:
    """An e8m0 scale can lie outside e4m3fn's range, so the codes follow from the clamped one."""
    _, exponents = _microscale(x, True, NV_BLOCK, EVEN, False, g, None, None, caller, "x")
    scale = _as_rows(scale_values(exponents)).clamp(_SMALLEST_E4M3, _LARGEST_E4M3)
    factor = scale.reciprocal() if g is None else g.detach().reshape(()) / scale
    blocks = _as_rows(x.detach()).float().unflatten(-1, (scale.shape[1], NV_BLOCK))
    codes = e2m1_codes((blocks * factor[..., None]).nan_to_num(0).flatten(1))
    return (
        joined_nibbles(codes).reshape(*x.shape[:-1], x.shape[-1] // 2),
        to_blocked(scale.to(_E4M3)).view(padded_shape(*scale.shape)),
    )


@takes_arrays
def triton_quantize_nvfp4(
    x: Tensor,
    global_scale: Tensor | None,
    use_e8m0_scale: bool = False,
    use_precise_math: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantizes [..., K] to NVFP4, where a value is `q * scale / global_scale`.

    Returns float4_e2m1fn_x2 [..., K / 2], and blocked e4m3fn scales in their padded 2-D shape.

    Args:
        x: Its K is a multiple of 16.
        global_scale: One fp32 value, as `global_scale_nvfp4` gives. None stands for 1.
        use_e8m0_scale: Gives the powers of two of `RoundingMode.even`, within e4m3fn's range.
        use_precise_math: Accepted for MSLK's callers. The division is always the precise one.
    """
    caller = "triton_quantize_nvfp4"
    require_tensor(caller, "x", x)
    if global_scale is not None:
        require_tensor(caller, "global_scale", global_scale)
    if use_e8m0_scale:
        codes, scale = _with_powers_of_two(caller, x, global_scale)
    else:
        options = True, NV_BLOCK, E4M3_SCALES, True, global_scale, None, None
        codes, scale = _microscale(x, *options, caller, "x")
    return viewed(codes, FP4_PAIRS), scale.view(_E4M3)


@takes_arrays
def nvfp4_quantize_stacked(
    m_sizes: Tensor, input: Tensor, global_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """`triton_quantize_nvfp4` on groups laid out as in `quantize_mx4_stacked`.

    `global_scale` has a value for each group. The scales are 2-D, with ΣM + 127 · G rows.
    """
    caller = "nvfp4_quantize_stacked"
    for name, tensor in (("m_sizes", m_sizes), ("input", input), ("global_scale", global_scale)):
        require_tensor(caller, name, tensor)
    options = True, NV_BLOCK, E4M3_SCALES, True, global_scale, m_sizes, None
    codes, scale = _microscale(input, *options, caller, "input")
    return viewed(_as_rows(codes), FP4_PAIRS), scale.view(_E4M3)


@takes_arrays
def to_mxfp8(data_hp: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Quantizes [..., K] to MXFP8. Returns plain e8m0 [..., K / block_size] first, then e4m3fn.

    A scale is the least power of two that does not clip. The GEMM ops take `to_blocked` of them.
    """
    require_tensor("to_mxfp8", "data_hp", data_hp)
    require_multiple("to_mxfp8", "block_size", block_size, core.MIXED_BLOCK_UNIT)
    options = False, block_size, RCEIL, False, None, None, None
    codes, scale = _microscale(data_hp, *options, "to_mxfp8", "data_hp")
    return viewed(scale, E8M0), codes.view(_E4M3)


def _amax(x: Tensor) -> Tensor:
    """In fp32, along the last side, which may be empty."""
    if not x.shape[-1]:
        return x.new_zeros(x.shape[:-1], dtype=torch.float32)
    return x.detach().abs().amax(-1).float()


def _global_scale(amax: Tensor) -> Tensor:
    return (_LARGEST_NVFP4 / amax).clamp(max=_LARGEST_GLOBAL_SCALE).masked_fill(amax == 0, 1)


@takes_arrays
def global_scale_nvfp4(x: Tensor) -> Tensor:
    """448 · 6 / max|x| as an fp32 scalar, up to 2¹⁰⁰. It is 1 if `x` is all zeros."""
    require_tensor("global_scale_nvfp4", "x", x, FLOAT_DTYPES)
    return _global_scale(_amax(x.flatten()))


def _check_sizes(caller: str, m_sizes: Tensor, rows: int) -> None:
    """Only where reading them waits for nothing."""
    if torch.compiler.is_compiling() or not m_sizes.is_cpu or type(m_sizes) is not Tensor:
        return
    sizes = m_sizes.tolist()
    if min(sizes, default=0) < 0 or sum(sizes) > rows:
        raise ValueError(
            f"{caller}: m_sizes is {sizes}, but none may be negative, and input has {rows} rows"
        )


@takes_arrays
def calculate_group_max(input: Tensor, m_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's `global_scale_nvfp4`, despite its name, and each row's int64 group.

    An empty group gets the largest fp32. A row past the last of G groups is in group G.
    """
    caller = "calculate_group_max"
    require_tensor(caller, "input", input, FLOAT_DTYPES)
    require_tensor(caller, "m_sizes", m_sizes, (torch.int32, torch.int64))
    require_same_device(caller, input=input, m_sizes=m_sizes)
    if input.dim() == 0:
        refuse_shape(caller, "input", input, "must be [..., K]")
    if m_sizes.dim() != 1:
        refuse_shape(caller, "m_sizes", m_sizes, "must be [G]")
    amax = _amax(input).flatten()
    _check_sizes(caller, m_sizes, amax.shape[0])
    rows = torch.arange(amax.shape[0], device=input.device)
    group = torch.searchsorted(m_sizes.clamp(min=0).cumsum(0), rows, right=True)
    largest = amax.new_zeros(m_sizes.shape[0] + 1).scatter_reduce(0, group, amax, "amax")[:-1]
    return _global_scale(largest).masked_fill(m_sizes <= 0, torch.finfo(torch.float32).max), group
