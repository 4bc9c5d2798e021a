"""Inputs for `fused_moe`, and how near its reference it must come."""

import torch

import genai_ops
from genai_ops.nn import ALL_RECIPES, ExpertWeights, QuantizedLinear
from support import BF16

RECIPES = [("bf16", None), *((each, None) for each in ALL_RECIPES)]
RECIPES += [(each, "int8") for each in ("int4", "mxfp4", "nvfp4")]


def weights_of(recipe, experts, n, k, activations=None, bias=False):
    """Rows differ in size, so that a wrong scale shows."""
    weight = torch.randn(experts, n, k) * (torch.rand(experts, n, 1) + 0.5) * max(k, 1) ** -0.5
    if recipe == "bf16":
        return weight.to(BF16)
    offsets = torch.randn(experts, n) / 4 if bias else None
    return ExpertWeights.from_float(weight, recipe, offsets, activations)


def layer_of(recipe, experts, inner, width, activations=None, bias=False):
    shapes = (2 * inner, width), (width, inner)
    return [weights_of(recipe, experts, *shape, activations, bias) for shape in shapes]


def with_int4_extras(experts, n, k, activations):
    """Each expert but the first has zero points, and an order of its own."""
    layers = []
    for index in range(experts):
        layer = QuantizedLinear.from_float(torch.nn.Linear(k, n, False), "int4", activations)
        extras = {
            "weight_zero_point": torch.randint(-2, 3, (n, k // 32), dtype=torch.int8),
            "input_order": torch.randperm(k).int(),
        }
        layer.load_state_dict(layer.state_dict() | (extras if index else {}), strict=False)
        layers.append(layer)
    return ExpertWeights.from_layers(layers)


def routed(tokens, width, experts, top_k):
    chosen = torch.rand(tokens, max(experts, top_k)).argsort()[:, :top_k] % experts
    x = torch.randn(tokens, width) * (torch.rand(tokens, 1) + 0.5)
    return x.to(BF16), chosen, torch.rand(tokens, top_k) + 0.25


def check_moe(*arguments, **options):
    """Each token's error is that of a few roundings to bf16, or of some codes moving by a step.

    A product that rounds the other way can move a code of the quantized activation. If it moves
    their largest, it changes their scale, and with it a share of all the codes.
    """
    actual = genai_ops.fused_moe(*arguments, **options)
    expected = genai_ops.reference.fused_moe(*arguments, **options)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(
        min=1e-30
    )
    if errors.numel():
        assert errors.max() < 2**-4, errors
        assert errors.median() < 2**-6, errors
    return actual
