"""Fp8Linear computes what the reference ops do, on every back end."""

import pytest
import torch

from genai_ops import reference
from genai_ops.nn import RECIPES, Fp8Linear, QuantizedLinear
from genai_ops.nn._recipes import scale_shape
from genai_ops.reference._layouts import spread_scales
from genai_ops.reference.gemm import scaled_product
from support import (
    FLOATS,
    FP8,
    LAYOUTS,
    all_codes,
    assert_same,
    assert_within_rounding,
    edge_shapes,
    guarded,
    integers,
    laid_out,
    name_of,
    powers_of_two,
)

pytestmark = pytest.mark.kernels("gemm", "quantize")


def rounded(x, recipe, group_rows):
    """The values that the recipe's codes and scales stand for, by the reference ops."""
    if recipe == "groupwise":
        q, scale = reference.quantize_fp8_block(x, group_rows, 128)
        return q.double() * spread_scales(scale, q, group_rows, 128)
    quantize = (
        reference.quantize_fp8_tensor if recipe == "tensorwise" else reference.quantize_fp8_row
    )
    q, scale = quantize(x)
    return q.double() * scale[..., None]


def layer_holding(weight, weight_scale, recipe):
    layer = Fp8Linear(weight.shape[1], weight.shape[0], bias=False, recipe=recipe)
    layer.load_state_dict({"weight": weight, "weight_scale": weight_scale})
    return layer


@pytest.mark.parametrize("shape", [*edge_shapes(), (0, 3, 4), (2, 0, 4), (20, 3, 0)], ids=name_of)
def test_packed_weights_at_the_edges(backend, shape):
    m, n, k = shape
    x, wq = integers(m, k, dtype=torch.float32), integers(n, k)
    x[:, ::128] = 448  # Makes every scale of x 1, so that quantizing it changes nothing.
    for recipe in RECIPES:
        w_scale = powers_of_two(*scale_shape(recipe, n, k))
        y = layer_holding(wq, w_scale, recipe)(x)
        spread = spread_scales(w_scale, wq, 128, 128) if recipe == "groupwise" else w_scale
        assert_same(y, scaled_product(x, wq.float() * spread))


@pytest.mark.parametrize("leading", [(), (5,), (3, 11)], ids=name_of)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.e4m3fn
@pytest.mark.in_turn
def test_from_float(backend, recipe, dtype, leading):
    linear = torch.nn.Linear(333, 150, dtype=dtype).requires_grad_(False)
    layer = Fp8Linear.from_float(linear, recipe)
    x = (torch.randn(*leading, 333) * torch.rand(333)).to(dtype)
    x_values = x.bfloat16() if recipe == "weight-only" else rounded(x, recipe, 1)
    for layout in LAYOUTS:
        y = layer(laid_out(x, layout))
        assert y.dtype == dtype
        assert_within_rounding(y, x_values, rounded(linear.weight, recipe, 128), bias=linear.bias)


@pytest.mark.parametrize("m", [1, 17])
@pytest.mark.parametrize("dtype", FP8, ids=name_of)
def test_every_packed_code(backend, dtype, m):
    wq, x = all_codes(dtype)[:, None], torch.randn(m, 1)
    xq, x_scale = reference.quantize_fp8_per_row(x, output_dtype=dtype)
    y = layer_holding(wq, torch.ones(256, 1), "rowwise")(x)
    assert_same(y, scaled_product(xq, wq, x_scale))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "shape",
    [(m, 70, 2201) for m in (1, 3, 12, 13, 14, 15, 33, 183)] + [(270, 230, 4163), (5, 33, 3)],
    ids=name_of,
)
@pytest.mark.parametrize(
    ("recipe", "block"),
    [("rowwise", None), ("int8", None), ("groupwise", (128, 128)), ("groupwise", (24, 192))],
)
@pytest.mark.in_turn
def test_panels_over_several_slices_of_k(backend, recipe, block, shape):
    """No read may pass the packed weight's end, and a block of K may span two slices."""
    m, n, k = shape
    layer = QuantizedLinear(k, n, bias=False, recipe=recipe, block_size=block)
    x, wq = integers(m, k, dtype=torch.float32), integers(n, k, dtype=layer.weight.dtype)
    x[:, ::64] = 127 if recipe == "int8" else 448
    w_scale = powers_of_two(*layer.weight_scale.shape)
    layer.load_state_dict({"weight": wq, "weight_scale": w_scale})
    layer.packed_weight = guarded(layer.packed_weight)
    spread = spread_scales(w_scale, wq, *block) if block else w_scale
    assert_same(layer(x), scaled_product(x, wq.float() * spread))
