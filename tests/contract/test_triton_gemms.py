"""The adapters for upstream's Triton GEMMs follow each option, or refuse it."""

import inspect
import re

import pytest
import torch

import genai_ops
from genai_ops.compat import triton_gemms as adapters
from genai_ops.reference.gemm import scaled_product
from samples import sample
from support import BF16, assert_same, integers, powers_of_two

F16 = torch.float16


@pytest.mark.parametrize("as_torch_op", [False, True])
def test_dense(as_torch_op):
    home = adapters.TRITON_OPS if as_torch_op else vars(adapters)
    row, block = home["matmul_fp8_row"], home["matmul_fp8_block"]
    a, b, bias = integers(2, 3, 300), integers(5, 300), torch.randn(5)
    a_scale, b_scale = powers_of_two(2, 3), powers_of_two(5)
    exact = scaled_product(a, b, a_scale, b_scale, bias)
    compiled = torch.compile(lambda *args: row(*args), fullgraph=True, backend="aot_eager")
    assert_same(compiled(a, b, a_scale, b_scale, bias), exact.to(BF16))
    assert_same(row(a, b, a_scale, b_scale, bias, F16, tma_persistent=False), exact.to(F16))
    assert_same(row(a, b, None, b_scale), scaled_product(a, b, None, b_scale).to(BF16))
    for blocks, shapes in (((), [(1, 2)] * 2), ((2, 4, 128), [(3, 3), (2, 3)])):
        operands = (a, b, *(powers_of_two(*shape) for shape in shapes))
        expected = genai_ops.reference.f8f8bf16_blockwise(*operands, *blocks or [256] * 3)
        assert_same(block(*operands, *blocks), expected)
    for function, dtype in ((row, torch.float32), (block, F16)):
        with pytest.raises(TypeError, match=rf"matmul_fp8_\w+: dot_out_dtype is {dtype}, but must"):
            function(a, b, a_scale, b_scale, dot_out_dtype=dtype)


@pytest.mark.parametrize("name", adapters.TRITON_OPS)
def test_a_torch_op_has_its_functions_arguments(name):
    parameters = inspect.signature(getattr(adapters, name)).parameters.values()
    assert [(each.name, each.default) for each in parameters] == [
        (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty)
        for each in adapters.TRITON_OPS[name].default._schema.arguments
    ]


@pytest.mark.parametrize("op", ["f8f8bf16_groupwise", "f8f8bf16_groupwise_grouped"])
def test_groupwise(op):
    arguments, adapter = sample(op), getattr(adapters, f"matmul_{op}")
    expected, output = getattr(genai_ops, op)(**arguments), torch.empty(3, 5, dtype=BF16)
    assert_same(adapter(**arguments), expected)
    assert adapter(**arguments, output=output) is output
    assert_same(output, expected)
    with pytest.raises(ValueError, match=rf"matmul_{op}: output has shape \[1, 3, 5\]"):
        adapter(**arguments, output=output[None])


@pytest.mark.kernels("gemm")
def test_grouped(backend):
    sizes, groups = torch.tensor([2, 0, 3], dtype=torch.int32), torch.tensor([0, 0, 2, 2, 2])
    xq, wq = integers(6, 40), integers(3 * 7, 40)  # No group has the last row.
    x, w = xq.to(BF16), wq.to(BF16)
    exact = torch.einsum("mk,mnk->mn", x[:5].float(), w.view(3, 7, 40)[groups].float())

    def check(y, rows):
        assert_same(y, torch.cat([rows, torch.zeros(1, 7)]).to(BF16))

    check(adapters.grouped_gemm(x, w, sizes), exact)
    check(adapters.grouped_gemm(x.to(F16), w.to(F16), sizes), exact)
    bias, weights = torch.randn(3, 7).to(BF16), torch.randn(6).to(BF16)
    y = adapters.grouped_gemm(x, w, sizes, bias, weights)
    check(y, (exact + bias[groups]) * weights[:5, None])
    x_scale, w_scale = powers_of_two(6), powers_of_two(3 * 7)
    y = adapters.grouped_gemm_fp8_rowwise(xq, wq, sizes, x_scale, w_scale, use_fast_accum=False)
    check(y, exact * x_scale[:5, None] * w_scale.view(3, 7)[groups])

    indices, output = torch.tensor([1, 0, 1, 1, 0, -1]), torch.ones(2, 7)
    expected = output.index_add(0, indices[:5], exact.to(BF16).float())
    y = adapters.grouped_gemm(x, w, sizes, _output_tensor=output, _scatter_add_indices=indices)
    assert y is output
    assert_same(output, expected)


@pytest.mark.parametrize(("name", "op"), [("dgrad", "grad"), ("wgrad", "wgrad")])
def test_gradients(name, op):
    x, w, sizes, _ = sample(op := f"bf16bf16bf16_grouped_{op}").values()
    y = getattr(adapters, f"grouped_gemm_{name}")(x=x, w=w, m_sizes=sizes)
    assert_same(y, getattr(genai_ops, op)(x, w, sizes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": integers(5, 8, dtype=BF16)}, "w has shape [5, 8], but must be [G · N, K]"),
        ({"m_sizes": torch.ones(0)}, "m_sizes has shape [0], but must be [G]"),
        ({"bias": torch.ones(3, 2)}, "bias has shape [3, 2], but W [2, 2, 8] needs"),
        ({"token_weights": torch.ones(1)}, "token_weights has shape [1], but x needs [3]"),
        ({"_output_tensor": torch.ones(3, 2)}, "give both _output_tensor and _scatter_add_indices"),
    ],
)
def test_message(changes, message):
    operands = {"x": integers(3, 8, dtype=BF16), "w": integers(4, 8, dtype=BF16)}
    with pytest.raises(ValueError, match=re.escape(f"grouped_gemm: {message}")):
        adapters.grouped_gemm(**operands | {"m_sizes": torch.tensor([1, 2])} | changes)
