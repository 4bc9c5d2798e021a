"""Random operands for the 4-bit and MX GEMMs, whose sums are exact in any order.

Every value has at most 8 significant bits, so rounding it to bf16 changes nothing either.
"""

import torch

from genai_ops import reference
from genai_ops.ops import storage_types
from support import BF16, E4M3, integers, powers_of_two, scales

INT4_OPS = ("bf16i4bf16_rowwise", "bf16i4bf16_shuffled", "f8i4bf16_rowwise", "f8i4bf16_shuffled")
# For each kind of microscaled GEMM: whether X and W are FP4, and the size of a block.
KINDS = {
    "mxfp4": (True, True, 32),
    "mxfp4-16": (True, True, 16),
    "nvfp4": (True, True, 16),
    "mx8mx4": (False, True, 32),
    "mxfp8": (False, False, 32),
}
GROUPED_MM = {
    "mxfp4": "f4f4bf16_grouped_mm",
    "nvfp4": "f4f4bf16_grouped_mm",
    "mx8mx4": "mx8mx4bf16_grouped_mm",
    "mxfp8": "mx8mx8bf16_grouped_mm",
}


INT4, E2M1, E8M0 = "int4", "float4_e2m1fn", "float8_e8m0fnu"


def decoded(codes, kind):
    """In fp64. interop/test_low_bit_oracles.py holds this to ml_dtypes."""
    if kind == E2M1:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        return torch.cat([magnitudes, -magnitudes])[codes.long()]
    if kind == E8M0:
        return torch.tensor([2.0 ** (b - 127) for b in range(255)], dtype=torch.float64)[
            codes.long()
        ]
    return (codes ^ 8).double() - 8 if kind == INT4 else codes.byte().view(E4M3).double()


def random_bytes(*shape, dtype=torch.uint8):
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


def int4_operands(op, m, n, k, group, stack=(), dtype=BF16):
    """All but any `M_sizes`. Random bytes are a weight in any order, so none is shuffled."""
    rows, count = (*stack, m) if op.endswith("batched") else (m,), k // group
    w = random_bytes(*stack, n, k // 2, dtype=torch.int8)
    if op.startswith("f8i4bf16_shuffled"):
        steps = (torch.randint(6, 16, (*stack, count, n)) / 8).to(E4M3)
        table = reference.preshuffle_i4(w, steps)[1]
        return [integers(m, k), w, scales(m), scales(*stack, n), table]
    scale = powers_of_two(*stack, count, n)
    pair = [scale.to(dtype), (scale * torch.randint(-4, 5, scale.shape)).to(dtype)]
    if op.startswith("f8"):
        return [integers(m, k), w, scales(m), *pair]
    return [integers(*rows, k, dtype=BF16), w, *pair]


def microscaled(kind, is_w, *shape):
    """Codes that stand for `shape`, and their plain scales."""
    *rows, k = shape
    codes = random_bytes(*rows, k // 2) if KINDS[kind][is_w] else integers(*shape)
    blocks = (*rows, k // KINDS[kind][2])
    if kind == "nvfp4":
        return codes, (torch.randint(1, 5, blocks) / 2).to(E4M3)
    return codes, torch.randint(126, 129, blocks, dtype=torch.uint8)


def joined(parts):
    """Plain scales, each blocked alone."""
    blocked = [reference.to_blocked(part).view(torch.uint8) for part in parts]
    return torch.cat(blocked).view(parts[0].dtype)


def dense_call(kind, m, n, k, plain=()):
    """An op, and its arguments by name. `plain` names the scales that are not blocked."""
    (xq, x_scale), (wq, w_scale) = microscaled(kind, False, m, k), microscaled(kind, True, n, k)
    arguments = {"XQ": xq, "WQ": wq, "x_scale": x_scale, "w_scale": w_scale}
    for name in {"x_scale", "w_scale"} - set(plain):
        arguments[name] = reference.to_blocked(arguments[name])
    if kind == "mx8mx4":
        return "mx8mx4bf16", arguments
    options = {"output": None, "global_scale": scales(1) if kind == "nvfp4" else None}
    return "f4f4bf16", arguments | options | {"mxfp4_block_size": KINDS[kind][2]}


def _grouped(kind, xq, wq, x_scale, w_scale, sizes):
    arguments = {"XQ": xq, "WQ": wq.mT, "x_scale": x_scale, "w_scale": w_scale}
    arguments |= {"offsets": torch.tensor(sizes).cumsum(0).int(), "output": None}
    return arguments | ({"global_scale": scales(len(sizes))} if kind == "nvfp4" else {})


def grouped_by_rows(kind, sizes, n, k, spare_rows=0, plain=()):
    """The arguments of a `_grouped_mm` op whose offsets cut M."""
    xq, x_scale = microscaled(kind, False, sum(sizes) + spare_rows, k)
    wq, w_scale = microscaled(kind, True, len(sizes), n, k)
    x_scale = x_scale if "x_scale" in plain else joined(x_scale[: sum(sizes)].split(sizes))
    w_scale = w_scale if "w_scale" in plain else reference.to_blocked(w_scale)
    return _grouped(kind, xq, wq, x_scale, w_scale, sizes)


def grouped_by_depth(kind, m, n, depths):
    """The same, where they cut K."""
    xq, x_scale = microscaled(kind, False, m, sum(depths))
    wq, w_scale = microscaled(kind, True, n, sum(depths))
    blocks = [depth // KINDS[kind][2] for depth in depths]
    pair = (joined(scale.split(blocks, 1)) for scale in (x_scale, w_scale))
    return _grouped(kind, xq, wq, *pair, depths)


def as_stacked(arguments):
    """Those of `f4f4bf16_grouped_stacked`, from those of `grouped_by_rows`."""
    ends = arguments["offsets"].long()
    operands = {name: arguments[name] for name in ("XQ", "WQ", "x_scale", "w_scale")}
    return operands | {
        "WQ": arguments["WQ"].mT,
        "M_sizes": ends.diff(prepend=ends.new_zeros(1)),
        "global_scale": arguments.get("global_scale"),
    }


def hard_blocks():
    """Rows of 32 that hold every tie of e2m1, and whose largest lie where a scale steps up."""
    ties = torch.arange(-15, 16) / 4
    tops = torch.tensor([4, 4 * 2**0.5, 6, 7, 8])
    tops = torch.cat([tops, tops.nextafter(2 * tops), tops.nextafter(0 * tops)])
    rows = torch.cat([tops[:, None], ties.expand(len(tops), -1)], 1)
    rows[:, 16], rows[:, 17] = -5, -0.0
    ends = torch.zeros(4, 32)
    ends[1, 0], ends[2, 1], ends[3, 20] = torch.nan, torch.inf, torch.finfo(torch.float32).max
    return torch.cat([rows * 2.0**power for power in (0, -12, 9, -124, 120)] + [ends])


def quantizer_samples():
    """Good arguments, by name, for each 4-bit and MX function that is not an op."""
    x, sizes, q = torch.randn(3, 64).to(BF16), torch.tensor([1, 2]), random_bytes(3, 32)
    g, exponents = scales(1), torch.randint(120, 130, (512,), dtype=torch.uint8)
    return {
        "int4_row_quantize": {"x": x, "group_size": 32},
        "int4_row_quantize_zp": {"x": x, "group_size": 32},
        "pack_int4": {"x": q.view(torch.int8)},
        "quantize_int4_preshuffle": {"w": torch.randn(16, 64), "group_size": 32},
        "triton_quantize_mx4": {"input": x},
        "triton_quantize_mx4_unpack": {"input": x, "stochastic_casting": True, "seed": 5},
        "quantize_mx4_stacked": {"m_sizes": sizes, "x": x},
        "triton_quantize_nvfp4": {"x": x, "global_scale": g},
        "nvfp4_quantize_stacked": {"m_sizes": sizes, "input": x, "global_scale": scales(2)},
        "calculate_group_max": {"input": x, "m_sizes": sizes},
        "global_scale_nvfp4": {"x": x},
        "to_mxfp8": {"data_hp": x},
        "to_blocked": {"x": random_bytes(3, 2, dtype=storage_types.E8M0)},
        "from_blocked": {"x": exponents, "original_shape": (3, 2)},
        "fp4_to_float": {"x": q},
        "dequantize_mx4": {"input_quantized": q, "scale": exponents},
        "dequantize_nvfp4": {"input_quantized": q, "scale": integers(128, 4), "global_scale": g},
    }
