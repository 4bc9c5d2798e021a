"""A GEMM's operands, whose values every format and recipe holds exactly.

So each contender works out the same product, and its error is its own.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Run, Shape, relative_error
from genai_ops.bench.devices import Device

BLOCK = 128
_IN_4_BITS = (-128.0, -64.0, 0.0, 0.0, 64.0, 128.0, 128.0)


def tiled(make: Callable[[int], Tensor], rows: int, period: int = 257) -> Tensor:
    """`rows` rows, which repeat a few that are slow to make."""
    block = make(min(rows, period))
    return block.repeat(-(-rows // len(block)), *[1] * (block.dim() - 1))[:rows]


def spread(count: int, most: int) -> Tensor:
    """Up to `most` numbers below `count`, the first and the last among them."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()


class Operand:
    """Codes, with a power of two for each 128 rows. Each 128 of a row reach FP8's largest value.

    `in_4_bits` takes the few values that INT4, MXFP4 and NVFP4 all hold.
    """

    def __init__(
        self,
        rows: int,
        k: int,
        device: torch.device,
        for_any_format: bool = False,
        in_4_bits: bool = False,
    ) -> None:
        def codes(count: int) -> Tensor:
            if in_4_bits:
                values = torch.tensor(_IN_4_BITS)[torch.randint(len(_IN_4_BITS), (count, k))]
                values.view(-1, 16).scatter_(1, torch.randint(16, (count * k // 16, 1)), -256)
                return values.to(torch.float8_e4m3fn).to(device)
            values = (torch.randn(count, k) * 100).clamp(-448, 448)
            step = 1 if for_any_format else BLOCK  # Every format holds its own largest value.
            values[:, ::step] = 448 * values[:, ::step].sign()
            return values.to(torch.float8_e4m3fn).to(device)

        self._codes = tiled(codes, rows)
        self.block_scales = (2.0 ** torch.randint(-9, -6, (-(-rows // BLOCK),))).to(device)
        self._row_scales = self.block_scales.repeat_interleave(BLOCK)[:rows].clone()
        self.q, self.scale = self._codes, self._row_scales
        if genai_ops.default_fp8(device) == torch.float8_e4m3fnuz:
            self.q, self.scale = genai_ops.to_fnuz(self.q, self.scale)
            self.block_scales = self.block_scales * 2

    def use_one_scale(self) -> None:
        for scales in (self.block_scales, self._row_scales, self.scale):
            scales.fill_(float(scales[0]))

    @cached_property
    def bf16(self) -> Tensor:
        return genai_ops.dequantize_fp8_row(self._codes, self._row_scales)

    def exact(self, rows: Tensor) -> Tensor:
        codes = self._codes.view(torch.uint8)[rows].view(self._codes.dtype)
        return codes.double() * self._row_scales[rows, None]

    def in_blocks(self, every_row: bool) -> Tensor:
        """[rows or blocks of them, blocks of K]"""
        scales = self.scale if every_row else self.block_scales
        return scales[:, None].repeat(1, -(-self.q.shape[1] // BLOCK))


class Operands:
    def __init__(
        self,
        shape: Shape,
        device: Device,
        groups: int = 1,
        for_any_format: bool = False,
        in_4_bits: bool = False,
    ) -> None:
        m, n, k = shape
        # Ours and the fastest peers each rotate a copy or more of the weight, some of them in fp32.
        device.require_memory(
            (16 if groups == 1 else 8) * groups * n * k + 14 * m * (n + k) + 5 * device.cold_bytes
        )
        self.shape, self.device, self.groups = shape, device, groups
        self.x = Operand(m, k, device.torch, for_any_format, in_4_bits)
        self.w = Operand(groups * n, k, device.torch, for_any_format, in_4_bits)

    def cold(self, function: Callable[[Tensor], object], weight: Tensor) -> Run:
        """Calls `function` on a copy of `weight` that is in no cache."""
        weights = self.device.rotation(weight.clone, weight.nbytes)
        return lambda: function(next(weights))

    def error(self, y: Tensor, group_of_row: Tensor | None = None) -> float:
        """Of a sample of the result's rows and columns."""
        m, n, _ = self.shape
        if y.numel() != m * n:
            return torch.inf
        rows, columns = spread(m, 32), spread(n, 131)
        if group_of_row is None:
            expected = self.x.exact(rows) @ self.w.exact(columns).T
        else:
            pairs = zip(self.x.exact(rows), group_of_row[rows].tolist(), strict=True)
            expected = torch.stack([self.w.exact(group * n + columns) @ x for x, group in pairs])
        return relative_error(y.reshape(m, n)[rows][:, columns], expected)
