"""Saves what each instance makes of the same random operands.

Usage: outputs LIBRARY BACK_END FILE ARCHITECTURE/NAME...

The contract suite's small integers sum exactly in any order. These do not.
"""

import io
import sys
from pathlib import Path

import torch
from torch import Tensor

import genai_ops
from genai_ops.runtime.atomic import write_atomically
from genai_ops.runtime.backends import use_kernel
from tools.bump import library
from tools.rows import ROOT


def result_of(family: str, m: int, n: int, k: int) -> Tensor:
    torch.manual_seed(0)
    x, w = torch.randn(m, k), torch.randn(n, k)
    xq, wq = x.to(genai_ops.default_fp8()), w.to(genai_ops.default_fp8())
    x_scale, w_scale = torch.rand(m), torch.rand(n)
    along, down = k // 128, -(-n // 128)
    match family:
        case "rowwise":
            return genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale, torch.randn(n))
        case "preshuffled":
            shuffled = genai_ops.ck_preshuffle(wq)
            return genai_ops.f8f8bf16_rowwise_preshuffle(xq, shuffled, x_scale, w_scale)
        case "blockwise":
            scales = torch.rand(along, m), torch.rand(along, down)
            return genai_ops.f8f8bf16_groupwise(xq, wq, *scales)
        case "f32":
            scales = torch.rand(m, 2 * along), torch.rand(n, 2 * along)
            return genai_ops.f8f8bf16_blockwise(xq, wq, *scales, 1, 1, 64)
        case "weight_only":
            return genai_ops.bf16f8bf16_rowwise(x.bfloat16(), wq, w_scale)
        case "bf16":
            return genai_ops.bf16bf16bf16(x.bfloat16(), w.bfloat16())
        case "int8":
            return genai_ops.i8i8bf16((20 * x).to(torch.int8), (20 * w).to(torch.int8), 0.37)
        case "int4":
            codes, *affine = genai_ops.int4_row_quantize_zp(w)
            return genai_ops.bf16i4bf16_rowwise(x.bfloat16(), genai_ops.pack_int4(codes), *affine)
        case "fp4" | "mxfp4":
            (xq, x_scale), (wq, w_scale) = map(genai_ops.triton_quantize_mx4, (x, w))
            return genai_ops.f4f4bf16(xq, wq, x_scale, w_scale)
    raise ValueError(f"{__file__} has no problem for the family {family}")


def main() -> None:
    name, backend, file, *instances = sys.argv[1:]
    rows, results = library.LIBRARIES[name].instances(ROOT), {}
    for instance in instances:
        row = rows[instance]
        with genai_ops.use_backend(backend), use_kernel(row.name):
            m, n, k = row.tile
            results[instance] = result_of(row.family, m + 21, 2 * n, max(6 * k // 128, 4) * 128)
    torch.save(results, saved := io.BytesIO())
    write_atomically(Path(file), saved.getvalue())


if __name__ == "__main__":
    main()
