"""A 4-bit or MX `QuantizedLinear` computes what the references do, on every back end."""

import math

import pytest
import torch

from genai_ops import reference
from genai_ops.nn import QuantizedLinear
from genai_ops.reference.gemm import scaled_product
from genai_ops.reference.linear import rounded, rounded_to_int8
from low_bit import microscaled, random_bytes
from support import BF16, FLOATS, LAYOUTS, assert_same, integers, laid_out, name_of, powers_of_two

pytestmark = [pytest.mark.kernels("gemm", "quantize"), pytest.mark.in_turn]

LAYERS = [("mxfp8", None), *((r, a) for r in ("int4", "mxfp4", "nvfp4") for a in (None, "int8"))]
SHAPES = [
    (1, 1, 32),
    (2, 17, 96),
    (3, 80, 64),
    (4, 33, 576),
    (7, 16, 160),
    (17, 50, 128),
    (65, 35, 96),
    (70, 17, 1088),
    (0, 3, 32),
    (2, 0, 32),
    (20, 3, 0),
]


def random_layer(recipe, activations, n, k, group=None, dtype=BF16, has_zero_points=False):
    """Its sums with `exact_input` are exact in any order."""
    block_size = group and (1, group)
    layer = QuantizedLinear(k, n, recipe=recipe, block_size=block_size, activations=activations)
    state = {"bias": integers(n, dtype=torch.float32)}
    if recipe == "int4":
        blocks = n, k // layer.block_size[1]
        state |= {
            "weight": random_bytes(n, k // 2),
            "weight_scale": powers_of_two(*blocks).to(dtype),
        }
        if has_zero_points:
            state["weight_zero_point"] = torch.randint(-8, 8, blocks, dtype=torch.int8)
    else:
        state["weight"], state["weight_scale"] = microscaled(recipe, True, n, k)
    if recipe == "nvfp4":
        state["weight_global_scale"] = torch.tensor([4.0])
    layer.load_state_dict(state)
    return layer


def exact_input(layer, m):
    """Each block's int8 scale is 1 or 2."""
    x = integers(m, layer.in_features, dtype=torch.float32)
    block = math.gcd(layer.block_size[1], 128)
    x[:, 1::block] = 127
    return x * (1 + torch.randint(2, (m, x.shape[1] // block))).repeat_interleave(block, 1)


def check(layer, x):
    assert_same(layer(x), scaled_product(x, layer.dequantize(), bias=layer.bias))


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_shapes(backend, shape):
    for recipe, activations in LAYERS:
        layer = random_layer(recipe, activations, *shape[1:])
        check(layer, laid_out(exact_input(layer, shape[0]), "guarded"))


@pytest.mark.parametrize(
    ("k", "group", "dtype"),
    [(16, 16, BF16), (96, 48, torch.float16), (192, 64, torch.float32), (768, 384, BF16)],
    ids=name_of,
)
@pytest.mark.parametrize("m", [3, 65])
def test_int4_in_other_groups_with_zero_points(backend, m, k, group, dtype):
    for activations in (None, "int8"):
        layer = random_layer("int4", activations, 21, k, group, dtype, has_zero_points=True)
        check(layer, exact_input(layer, m))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_input_in_any_layout(backend, layout):
    for activations in (None, "int8"):
        layer = random_layer("int4", activations, 5, 64)
        x = exact_input(layer, 6).view(2, 3, 64).to(BF16)
        assert_same(layer(laid_out(x, layout)), layer(x.float()).to(BF16))


@pytest.mark.parametrize(("m", "dtype"), list(zip((1, 4, 65), FLOATS, strict=True)), ids=name_of)
@pytest.mark.parametrize(("recipe", "activations"), LAYERS)
def test_from_float(backend, recipe, activations, m, dtype):
    linear = torch.nn.Linear(160, 37, dtype=dtype).requires_grad_(False)
    layer = QuantizedLinear.from_float(linear, recipe, activations)
    x, w = (torch.randn(m, 160) * torch.rand(160)).to(dtype), rounded(linear.weight, recipe)
    torch.testing.assert_close(layer.dequantize().double(), w, rtol=2.0**-23, atol=0)
    values = rounded_to_int8(x, layer.block_size[1]) if activations else x.to(BF16).double()
    exact = values @ w.T + linear.bias
    # A kernel may round INT4's values to bf16, and an int8 input's too. The others fit it.
    roundings = (1 + 2.0**-8) ** ((recipe == "int4") + bool(activations)) - 1
    error = (roundings + 170 * 2.0**-24) * (values.abs() @ w.abs().T + linear.bias.abs())
    info = torch.finfo(dtype)
    error += info.eps / 2 * (exact.abs() + error).clamp(min=info.smallest_normal)
    by_reference = reference.quantized_linear(x, linear.weight, linear.bias, recipe, activations)
    for y in (layer(x), by_reference):
        assert y.dtype == dtype
        assert ((y - exact).abs() <= error).all()


@pytest.mark.parametrize("m", [2, 65])
@pytest.mark.parametrize("group", [16, 32, 96, 256])
def test_int8_activations_are_rounded_by_block(backend, group, m):
    """A block that has no 127 has a 254, so it loses its odd numbers."""
    layer = random_layer("int4", "int8", 5, 2 * group, group)
    x = exact_input(layer, m)
    x[:, ::2] = integers(m, group, dtype=torch.float32)
    values = rounded_to_int8(x, group)
    assert not torch.equal(values, x.double())
    assert_same(layer(x), scaled_product(values, layer.dequantize(), bias=layer.bias))


@pytest.mark.parametrize("m", [2, 65])
@pytest.mark.parametrize(("recipe", "group"), [("int4", 64), ("int4", 128), ("mxfp4", 32)])
def test_the_largest_sums_of_int8_do_not_overflow(backend, recipe, group, m):
    """Some kernels sum in 16 bits."""
    layer = random_layer(recipe, "int8", 3, 256, group)
    state = layer.state_dict()
    state["weight"][:] = torch.tensor([[0x77], [0x88], [0xFF]])
    layer.load_state_dict(state)
    check(layer, torch.full((m, 256), 127.0) * (-1) ** torch.arange(m)[:, None])
