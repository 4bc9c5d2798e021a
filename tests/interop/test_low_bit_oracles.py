"""The codes' values, and the MX and NVFP4 quantizers, agree with ml_dtypes and torchao."""

import ml_dtypes
import numpy as np
import torch

import genai_ops
from low_bit import E2M1, E8M0, INT4, decoded
from support import E4M3, assert_same, run_python


def test_every_code_stands_for_what_ml_dtypes_says():
    for kind, count in ((INT4, 16), (E2M1, 16), (E8M0, 255), (E4M3, 256)):
        codes, theirs = torch.arange(count).byte(), str(kind).removeprefix("torch.")
        expected = codes.numpy().view(getattr(ml_dtypes, theirs)).astype(np.float64)
        assert_same(decoded(codes, kind), torch.tensor(expected))


def test_every_bf16_rounds_as_ml_dtypes_rounds_it():
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    for largest, kind in ((6, ml_dtypes.float4_e2m1fn), (448, ml_dtypes.float8_e4m3fn)):
        values = every[every.abs() <= largest]
        x = torch.full((len(values), 32), float(largest))  # So that every scale is 1.
        x[:, 1] = values
        if largest == 6:
            q, _ = genai_ops.triton_quantize_mx4(x, rounding_mode=genai_ops.RoundingMode.floor)
            assert_same(genai_ops.triton_quantize_nvfp4(x, None, True)[0].view(torch.uint8), q)
            assert_same(genai_ops.triton_quantize_nvfp4(x, None)[0].view(torch.uint8), q)
            codes = q[:, 0] >> 4
        else:
            codes = genai_ops.to_mxfp8(x)[1].view(torch.uint8)[:, 1]
        assert np.array_equal(codes.numpy(), values.numpy().astype(kind).view(np.uint8))


def test_torchao_gives_the_same_bytes():
    """It has a process of its own, since importing it changes torch."""
    code = """
import sys, torch, genai_ops
sys.path.append(sys.prefix + "/apart")
from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

def check(ours, theirs):
    assert torch.equal(ours.view(torch.uint8).flatten(), theirs.view(torch.uint8).flatten())

torch.manual_seed(0)
x = torch.randn(130, 160) * 2.0 ** torch.randint(-4, 5, (130, 1))
for mode in ("floor", "even", "ceil"):
    scale, q = to_mx(x, torch.float4_e2m1fn_x2, 32, Mode[mode.upper()])
    ours = genai_ops.triton_quantize_mx4(x, rounding_mode=genai_ops.RoundingMode[mode])
    check(ours[0], q), check(ours[1], to_blocked(scale))
    check(genai_ops.to_blocked(scale), to_blocked(scale))
for ours, theirs in zip(genai_ops.to_mxfp8(x), to_mx(x, torch.float8_e4m3fn, 32, Mode.RCEIL)):
    check(ours, theirs)
# Torchao keeps the reciprocal, which only a power of two survives.
scale, q = nvfp4_quantize(x, 16, torch.tensor(1 / 16))
ours = genai_ops.triton_quantize_nvfp4(x, torch.tensor(16.0))
check(ours[0], q), check(ours[1], to_blocked(scale))
print("done")
"""
    assert run_python(code) == "done\n"
