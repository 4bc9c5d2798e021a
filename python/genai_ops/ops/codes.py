"""The values that 4-bit and MX codes stand for, and the layout of a layer's block scales."""

import torch
from torch import Tensor

from genai_ops.runtime import core

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NIBBLES = {
    "int4": [float((code ^ 8) - 8) for code in range(16)],
    "float4_e2m1fn_x2": [sign * each for sign in (1, -1) for each in E2M1_MAGNITUDES],
}
E8M0_NAN = 255


def split_nibbles(packed: Tensor) -> Tensor:
    """[..., K / 2] of any one-byte type as uint8 [..., K]. The low nibble comes first."""
    pairs = packed.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def joined_nibbles(codes: Tensor) -> Tensor:
    """The low nibbles of int8 or uint8 [..., K], as uint8 [..., K / 2]."""
    nibbles = codes.view(torch.uint8)
    return nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4


def code_values(codes: Tensor, element: str) -> Tensor:
    """In fp32. `element` is a format's `element_name`."""
    if element not in _NIBBLES:
        return codes.float()
    table = torch.tensor(_NIBBLES[element], dtype=torch.float32, device=codes.device)
    return table[split_nibbles(codes).int()]


def e2m1_codes(values: Tensor) -> Tensor:
    """The nearest, unpacked. It saturates, and takes the even code on a tie."""
    magnitude, codes = values.abs(), values.signbit().to(torch.uint8) << 3
    for code in range(1, len(E2M1_MAGNITUDES)):
        middle = (E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2
        codes += magnitude > middle if code % 2 else magnitude >= middle
    return codes


def scale_values(scale: Tensor) -> Tensor:
    """In fp32. Bytes are e8m0."""
    if scale.is_floating_point():
        return scale.float()
    codes = scale.view(torch.uint8).int()
    # Code 0 is a subnormal, and the same bit makes the last code a NaN.
    is_at_an_end = (codes == 0) | (codes == E8M0_NAN)
    return (codes << 23 | is_at_an_end.int() << 22).view(torch.float32)


def block_values(
    codes: Tensor,
    element: str,
    scale: Tensor,
    zero_point: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """(code - zero point) * (scale / global scale) in fp32, for scales of [..., blocks along K]."""
    values, scales = code_values(codes, element), scale_values(scale)
    if not values.numel():
        return values
    blocks = values.unflatten(-1, (scale.shape[-1], -1))
    if zero_point is not None:
        blocks -= zero_point[..., None]
    blocks *= (scales if global_scale is None else scales / global_scale)[..., None]
    return values


def to_panels(values: Tensor) -> Tensor:
    """[..., N, blocks] as a new [..., N / 16, blocks, 16], which every kernel reads in order."""
    n, rows = values.shape[-2], core.SCALE_PANEL_ROWS
    plain = values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values
    padded = torch.cat([plain, plain.new_zeros(*plain.shape[:-2], -n % rows, plain.shape[-1])], -2)
    panels = padded.unflatten(-2, (-(-n // rows), rows)).mT
    return panels.clone(memory_format=torch.contiguous_format)


def from_panels(panels: Tensor, n: int, dtype: torch.dtype | None = None) -> Tensor:
    """Undoes `to_panels`, which holds e4m3fn as bytes. `dtype` is the format's."""
    plain = panels.mT.flatten(-3, -2)[..., :n, :].clone(memory_format=torch.contiguous_format)
    return plain.view(dtype) if dtype == torch.float8_e4m3fn else plain
