"""Fp8Linear computes what the reference ops do, on every back end."""

import pytest
import torch

from genai_ops import reference
from genai_ops.nn import RECIPES, Fp8Linear
from genai_ops.reference.gemm import scaled_product
from support import (
    FLOATS,
    FP8,
    LAYOUTS,
    all_codes,
    assert_same,
    assert_within_rounding,
    edge_shapes,
    integers,
    laid_out,
    name_of,
    scales,
)


def layer_holding(weight, weight_scale, recipe):
    layer = Fp8Linear(weight.shape[1], weight.shape[0], bias=False, recipe=recipe)
    layer.load_state_dict({"weight": weight, "weight_scale": weight_scale})
    return layer


@pytest.mark.parametrize("shape", [*edge_shapes(), (0, 3, 4), (2, 0, 4), (20, 3, 0)], ids=name_of)
def test_packed_weights_at_the_edges(backend, shape):
    m, n, k = shape
    x, wq, w_scale = integers(m, k, dtype=torch.float32), integers(n, k), scales(n, 1)
    x[:, :1] = 448  # Makes each row's scale 1, so that quantizing it changes nothing.
    for recipe in RECIPES:
        y = layer_holding(wq, w_scale, recipe)(x)
        assert_same(y, scaled_product(x, wq, None, w_scale))


@pytest.mark.parametrize("leading", [(), (5,), (3, 11)], ids=name_of)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("recipe", RECIPES)
def test_from_float(backend, recipe, dtype, leading):
    linear = torch.nn.Linear(333, 50, dtype=dtype).requires_grad_(False)
    layer = Fp8Linear.from_float(linear, recipe)
    wq, w_scale = reference.quantize_fp8_row(linear.weight)
    x = torch.randn(*leading, 333).to(dtype)
    xq, x_scale = reference.quantize_fp8_row(x) if recipe == "rowwise" else (x.bfloat16(), None)
    for layout in LAYOUTS:
        y = layer(laid_out(x, layout))
        assert y.dtype == dtype
        assert_within_rounding(y, xq, wq, x_scale, w_scale, linear.bias)


@pytest.mark.parametrize("m", [1, 17])
@pytest.mark.parametrize("dtype", FP8, ids=name_of)
def test_every_packed_code(backend, dtype, m):
    wq, x = all_codes(dtype)[:, None], torch.randn(m, 1)
    xq, x_scale = reference.quantize_fp8_per_row(x, output_dtype=dtype)
    y = layer_holding(wq, torch.ones(256, 1), "rowwise")(x)
    assert_same(y, scaled_product(xq, wq, x_scale))
