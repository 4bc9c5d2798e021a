"""An fp32 result takes one GEMM, and rounds to the 16-bit results of the same kernel."""

from dataclasses import replace

import pytest
import torch

import genai_ops
from genai_ops.nn import QuantizedLinear
from genai_ops.runtime.backends import use_kernel
from genai_ops.weights.recipes import FORMATS
from gpu.problems import HOPPER_ROWS, ROWS, row_id
from simulated import units_run
from support import BF16, assert_same, check_op, integers, laid_out, powers_of_two, rowwise_operands

FAMILIES = ("rowwise", "preshuffled", "blockwise", "weight_only", "int8")
RECIPES = {"preshuffled": "rowwise", "blockwise": "groupwise", "weight_only": "weight-only"}
DENSE = [case for case in (*ROWS, *HOPPER_ROWS) if case.values[1].family in FAMILIES]


@pytest.mark.parametrize(("architecture", "row"), DENSE, ids=row_id)
def test_every_dense_tile_stores_every_type(simulated_as, monkeypatch, architecture, row):
    backend, (tile_m, tile_n, tile_k) = simulated_as(architecture), row.tile
    m, n, k = tile_m + 3, tile_n + 8, 4 * max(tile_k, 128)
    recipe = RECIPES.get(row.family, row.family)
    if row.family == "rowwise":
        # So the layer does not preshuffle.
        monkeypatch.setitem(FORMATS, recipe, replace(FORMATS[recipe], has_fp8_rows=False))
    layer = QuantizedLinear(k, n, recipe=recipe)
    state = layer.state_dict()
    state["weight"] = integers(n, k, dtype=state["weight"].dtype)
    state["weight_scale"] = powers_of_two(*state["weight_scale"].shape)
    layer.load_state_dict(state | {"bias": torch.randn(n)})
    # Each block of a row holds the format's largest value, so quantizing it changes nothing.
    x = integers(m, k, dtype=torch.float32)
    x[:, ::128] = 448 if state["weight"].is_floating_point() else 127
    scale = state["weight_scale"].double()
    if recipe == "groupwise":
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n]
    expected = (x.double() @ (state["weight"].double() * scale).T).float() + layer.bias

    units_run(backend)
    with use_kernel(row.name):
        for dtype in (torch.float32, BF16, torch.float16):
            assert_same(layer(x.to(dtype)), expected.to(dtype))
    assert row.name in units_run(backend)


def test_a_misaligned_result_is_written_in_place(simulator):
    x, w = (integers(*shape, dtype=genai_ops.default_fp8()) for shape in ((5, 32), (24, 32)))
    output = laid_out(torch.zeros(5, 24, dtype=BF16), "misaligned")
    units_run(simulator)
    genai_ops.f8f8bf16_rowwise_out(x, w, torch.ones(5), torch.ones(24), output)
    assert "copies" not in units_run(simulator)
    assert_same(output.clone(), (x.float() @ w.float().T).to(BF16))


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("kernel", ["", "skinny", "skinny_split2"])
def test_a_bias_of_any_type_is_read_in_place(simulator, dtype, kernel):
    own = genai_ops.default_fp8()
    operands, bias = rowwise_operands(6, 43, 64, own, own), torch.randn(43).to(dtype)
    units_run(simulator)
    with use_kernel(kernel):
        check_op("f8f8bf16_rowwise", *operands, bias, stored=["guarded"])
    assert "copies" not in units_run(simulator)
