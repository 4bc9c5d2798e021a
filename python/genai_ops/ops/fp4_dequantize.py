"""Widens MXFP4 and NVFP4 tensors, in plain torch. The GEMM ops need none of these."""

import math

import torch
from torch import Tensor

from genai_ops.ops.blocked_scales import padded_shape, unblocked
from genai_ops.ops.checks import refuse_shape, require_multiple, require_same_device, require_tensor
from genai_ops.ops.codes import block_values, code_values
from genai_ops.ops.storage_types import E8M0, FP4_PAIRS, viewed
from genai_ops.runtime.arrays import takes_arrays

_E2M1, _E4M3, _BYTES = "float4_e2m1fn_x2", torch.float8_e4m3fn, (torch.uint8, torch.int8)


def _require_codes(caller: str, name: str, codes: Tensor) -> None:
    require_tensor(caller, name, codes, (FP4_PAIRS, *_BYTES))
    if codes.dim() == 0:
        refuse_shape(caller, name, codes, "must be [..., K / 2]")


def _plain_scales(caller: str, codes: Tensor, scale: Tensor, block: int, is_mx: bool) -> Tensor:
    """As bytes, in the shape of the codes' blocks."""
    _require_codes(caller, "input_quantized", codes)
    require_tensor(caller, "scale", scale, (E8M0 if is_mx else _E4M3, *_BYTES))
    require_same_device(caller, input_quantized=codes, scale=scale)
    require_multiple(caller, "group_size", block, 2)
    *leading, k = *codes.shape[:-1], 2 * codes.shape[-1]
    if k % block:
        need = f"K, twice its last size, must be a multiple of group_size, which is {block}"
        refuse_shape(caller, "input_quantized", codes, need)
    shape, matrix = (*leading, k // block), (math.prod(leading), k // block)
    # As in the GEMM ops, int8 means blocked where the shape could mean either.
    may_be_plain = is_mx and (scale.dtype != torch.int8 or matrix != padded_shape(*matrix))
    if may_be_plain and scale.shape == shape:
        return viewed(scale, torch.uint8)
    return unblocked(caller, "scale", viewed(scale, torch.uint8), matrix).view(shape)


@takes_arrays
def fp4_to_float(x: Tensor) -> Tensor:
    """The values of e2m1 codes [..., K / 2], as fp32 [..., K]."""
    _require_codes("fp4_to_float", "x", x)
    return code_values(viewed(x, torch.uint8), _E2M1)


@takes_arrays
def dequantize_mx4(input_quantized: Tensor, scale: Tensor, group_size: int = 32) -> Tensor:
    """MXFP4 codes [..., K / 2] and their scales, blocked or plain, as bf16 [..., K]."""
    plain = _plain_scales("dequantize_mx4", input_quantized, scale, group_size, True)
    return block_values(viewed(input_quantized, torch.uint8), _E2M1, plain).bfloat16()


@takes_arrays
def dequantize_nvfp4(
    input_quantized: Tensor, scale: Tensor, global_scale: Tensor | None, group_size: int = 16
) -> Tensor:
    """Undoes `triton_quantize_nvfp4`, given the same `global_scale`. Returns bf16 [..., K]."""
    caller = "dequantize_nvfp4"
    plain = _plain_scales(caller, input_quantized, scale, group_size, False).view(_E4M3)
    if global_scale is not None:
        require_tensor(caller, "global_scale", global_scale, (torch.float32,))
        require_same_device(caller, input_quantized=input_quantized, global_scale=global_scale)
        if global_scale.numel() != 1:
            refuse_shape(caller, "global_scale", global_scale, "must hold one value")
        global_scale = global_scale.reshape(())
    return block_values(
        viewed(input_quantized, torch.uint8), _E2M1, plain, None, global_scale
    ).bfloat16()
