"""A program for FBGEMM GenAI and MSLK. Its argument says what became of the real fbgemm_gpu."""

import importlib
import sys
import warnings

import pytest
import torch

import genai_ops
from samples import PUBLIC_OPS, sample
from support import assert_same

real = sys.argv[1]
if real == "first":
    importlib.import_module("fbgemm_gpu")
elif real == "absent":
    sys.modules["fbgemm_gpu"] = None
elif real == "broken":
    torch.ops.load_library = lambda _: getattr(torch, "an undefined symbol")
with warnings.catch_warnings(record=True) as caught:
    genai_ops.compat.install()
    genai_ops.compat.install()
assert any("genai_ops stands in" in str(each.message) for each in caught) == (real == "broken")

import fbgemm_gpu.experimental.gen_ai  # noqa: E402, F401
import mslk.gemm  # noqa: E402, F401
from mslk.moe.activation import silu_mul, silu_mul_quant  # noqa: E402
from mslk.quantize.shuffle import ck_preshuffle  # noqa: E402
from mslk.quantize.triton import fp8_quantize  # noqa: E402

for op in PUBLIC_OPS:
    results = []
    for namespace in (genai_ops, torch.ops.fbgemm, torch.ops.mslk):
        torch.manual_seed(0)
        results.append(getattr(namespace, op)(**sample(op)))
        assert_same(results[-1], results[0])

x, cap = torch.randn(5, 300), torch.tensor([1.0])
for kind, theirs, ours in (
    ("row", (cap, None, 8), (cap, None, True, None, 8)),
    ("block", (2, 128, cap, False), (2, 128, cap, True, None, False)),
    ("group", (64, cap, None, False), (64, cap, None, False)),
    ("tensor", (), ()),
):
    name = f"quantize_fp8_{kind}"
    expected = getattr(genai_ops, name)(x, *ours)
    assert_same(getattr(fp8_quantize, f"triton_{name}")(x, *theirs), expected)
    for namespace in (fp8_quantize, torch.ops.triton):
        assert_same(
            getattr(namespace, name)(x, *ours, **{"use_triton": False} if kind == "tensor" else {}),
            expected,
        )
assert (silu_mul, silu_mul_quant, ck_preshuffle) == (
    genai_ops.silu_mul,
    genai_ops.silu_mul_quant,
    genai_ops.ck_preshuffle,
)

int4 = ("int4_row_quantize", "int4_row_quantize_zp", "pack_int4", "quantize_int4_preshuffle")
fp4 = ("triton_quantize_mx4", "triton_quantize_mx4_unpack", "triton_quantize_nvfp4", "RoundingMode")
fp4 += ("nvfp4_quantize_stacked", "calculate_group_max", "_to_blocked", "_from_blocked")
utilities = ("global_scale_nvfp4", "fp4_to_float", "dequantize_nvfp4", "dequantize_mx4")
rows = ("gather_scale_dense_tokens", "gather_scale_quant_dense_tokens")
rows += ("scatter_add_dense_tokens", "scatter_add_padded_tokens")
shuffles = ("combine_shuffling", "split_shuffling")
for module, names in {
    "mslk.moe": ("index_shuffling", *rows, *shuffles),
    "mslk.moe.gather_scatter": rows,
    "mslk.moe.shuffling": shuffles,
    "fbgemm_gpu.experimental.gen_ai.moe": ("index_shuffling", *rows, *shuffles),
    "fbgemm_gpu.experimental.gen_ai.moe.gather_scatter": rows,
    "fbgemm_gpu.experimental.gen_ai.moe.shuffling": shuffles,
    "mslk.quantize.shuffle": (*int4, "preshuffle_b_mfma"),
    "mslk.quantize.triton.fp4_quantize": fp4,
    "mslk.quantize.triton.fp4_utils": utilities,
    "mslk.quantize.triton.quantize_kernels.mx4_stacked": ["quantize_mx4_stacked"],
    "mslk.gemm.triton.fp8_gemm": ["to_mxfp8"],
    "fbgemm_gpu.experimental.gen_ai.quantize": int4,
    "fbgemm_gpu.experimental.gemm.triton_gemm.fp4_quantize": fp4,
    "fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm": ["to_mxfp8", "quantize_fp8_row"],
}.items():
    for name in names:
        assert getattr(importlib.import_module(module), name) is getattr(genai_ops, name.strip("_"))

for package in ("mslk.gemm.triton", "fbgemm_gpu.experimental.gemm.triton_gemm"):
    dense, grouped = (
        importlib.import_module(f"{package}.{m}") for m in ("fp8_gemm", "grouped_gemm")
    )
    xq, wq, x_scale, w_scale, _ = sample("f8f8bf16_rowwise").values()
    expected = genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale)
    for namespace in (dense, torch.ops.triton):
        assert_same(namespace.matmul_fp8_row(xq, wq, x_scale, w_scale), expected)
        assert namespace.matmul_fp8_block(xq, wq, cap[None], cap[None]).shape == (3, 5)
    sizes = torch.tensor([3])
    assert_same(grouped.grouped_gemm_fp8_rowwise(xq, wq, sizes, x_scale, w_scale), expected)
    assert grouped.grouped_gemm(xq.bfloat16(), wq.bfloat16(), sizes).shape == (3, 5)

for namespace in (torch.ops.fbgemm, torch.ops.mslk, fp8_quantize):
    with pytest.raises(AttributeError, match=r"bf16x9_gemm.*docs/migration"):
        namespace.bf16x9_gemm()

for statement in ("import mslk.attention", "from mslk.quantize.shuffle import no_such_shuffle"):
    with pytest.raises(ImportError, match="docs/migration"):
        exec(statement)

if real in ("first", "later"):
    assert torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2])).tolist() == [0, 1, 3]
    importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
if real == "later":
    from transformers import FbgemmFp8Config
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear, replace_with_fbgemm_fp8_linear

    floats = torch.nn.Linear(300, 7).requires_grad_(False)
    model = replace_with_fbgemm_fp8_linear(
        torch.nn.Sequential(torch.nn.Linear(300, 7)), [], FbgemmFp8Config(1.0), True
    )
    wq, w_scale = genai_ops.quantize_fp8_per_row(floats.weight)
    model.load_state_dict(
        {"0.weight": wq, "0.weight_scale": w_scale[:, None], "0.bias": floats.bias}, assign=True
    )
    model[0].input_scale_ub = cap
    assert type(model[0]) is FbgemmFp8Linear
    xq, x_scale = genai_ops.quantize_fp8_per_row(x, scale_ub=cap)
    expected = genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale)
    with torch.no_grad():
        assert_same(model(x[None])[0], expected + floats.bias)
    traced = torch.compile(
        lambda *operands: torch.ops.fbgemm.f8f8bf16_rowwise(*operands),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_same(traced(xq, wq, x_scale, w_scale), expected)
print("done")
