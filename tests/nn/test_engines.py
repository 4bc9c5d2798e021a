"""An engine loads codes and scales itself, in shards, and runs them with public calls alone."""

import pytest
import torch

import genai_ops
from genai_ops import weights
from genai_ops.nn import ALL_RECIPES, ExpertWeights, Fp8Linear, QuantizedLinear
from genai_ops.weights import QuantizedWeight
from support import E4M3, assert_same


def float_layer(k, n):
    return torch.nn.Linear(k, n).requires_grad_(False)


@pytest.mark.best_cpu_only
@pytest.mark.in_turn
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_layer_from_codes_is_the_layer_from_floats(backend, recipe):
    linear, x = float_layer(160, 9), torch.randn(3, 160)
    plain = weights.quantize(linear.weight, recipe)
    layer = QuantizedLinear.from_quantized(plain, linear.bias)
    expected = QuantizedLinear.from_float(linear, recipe)
    for tensor in (*plain.parts.values(), linear.bias):  # It has its own copies.
        tensor.view(torch.uint8).zero_()
    assert_same(layer(x), expected(x))
    assert_same([*layer.state_dict().values()], [*expected.state_dict().values()])


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_shards_stand_for_the_same_floats(recipe):
    whole = weights.quantize(torch.randn(300, 256), recipe)
    floats = whole.dequantize()
    assert_same(weights.shard(whole, 1, 128, 256).dequantize(), floats[:, 128:])
    rows = [weights.shard(whole, 0, *ends) for ends in ((0, 128), (128, 128), (128, 300))]
    assert_same(rows[2].dequantize(), floats[128:])
    joined = weights.concatenate(rows)
    assert joined.recipe == recipe
    assert_same([*joined.parts.values()], [*whole.parts.values()])


def test_a_fused_projection_keeps_each_shards_own_scale():
    shards = [
        weights.quantize(torch.randn(n, 64) * n, "tensorwise")._replace(
            input_scale=torch.tensor(n / 8)
        )
        for n in (8, 2, 3)
    ]
    joined = weights.concatenate(shards)
    assert (joined.recipe, joined.input_scale.tolist()) == ("rowwise", [1])
    assert_same(joined.dequantize(), torch.cat([each.dequantize() for each in shards]))
    assert Fp8Linear.from_quantized(joined).input_scale.tolist() == [1]


def test_int4_in_a_checkpoints_groups_with_zero_points():
    codes, scale = torch.randint(256, (4, 128), dtype=torch.uint8), torch.rand(4, 2).half()
    plain = QuantizedWeight(codes, scale, "int4")
    shifted = plain._replace(zero_point=torch.randint(-8, 8, (4, 2), dtype=torch.int8))
    part = weights.shard(weights.concatenate([plain, shifted]), 1, 64, 256)
    floats = torch.cat([plain.dequantize(), shifted.dequantize()])[:, 64:]
    assert_same(QuantizedLinear.from_quantized(part).dequantize(), floats)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_experts_that_are_filled_one_at_a_time(recipe):
    floats, stack = torch.randn(3, 64, 64), weights.empty(recipe, 64, 64, experts=3)
    for index, expert in enumerate(weights.unbind(stack)):
        with pytest.raises(ValueError, match=rf"weights\[{index}\].scale holds NaN .* every shard"):
            ExpertWeights.from_quantized(stack)
        for name, part in weights.quantize(floats[index], recipe).parts.items():
            expert.parts[name].copy_(part)
    x, routing = torch.randn(4, 64), (torch.randint(3, (4, 2)), torch.rand(4, 2))
    ours, expected = ExpertWeights.from_quantized(stack), ExpertWeights.from_float(floats, recipe)
    assert_same(stack.dequantize(), expected.dequantize())
    assert_same(*(genai_ops.fused_moe(x, each, each, *routing) for each in (ours, expected)))


def test_dequantizing_one_scale_for_each_row_of_a_square():
    weight = QuantizedWeight(torch.ones(2, 2).to(E4M3), torch.tensor([2.0, 3.0]), "rowwise")
    assert weight.dequantize().tolist() == [[2, 2], [3, 3]]


def test_scales_in_the_forms_that_checkpoints_have():
    codes = torch.ones(4, 32).to(E4M3)
    for recipe, scale in (
        ("rowwise", torch.full((4,), 2.0).half()),
        ("tensorwise", torch.tensor(2.0)),
    ):
        layer = QuantizedLinear.from_quantized(QuantizedWeight(codes, scale, recipe))
        assert layer(torch.full((32,), 448.0)).tolist() == [32 * 896] * 4
    exponents = torch.full((4, 1), 2.0).to(torch.float8_e8m0fnu)
    layer = QuantizedLinear.from_quantized(QuantizedWeight(codes, exponents, "mxfp8"))
    assert layer(torch.ones(32)).tolist() == [64] * 4


ROWS, BLOCKS, FP4 = (
    weights.quantize(torch.ones(130, 256), each) for each in ("rowwise", "groupwise", "nvfp4")
)
LAYER = QuantizedLinear.from_quantized


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: LAYER(ROWS.codes), TypeError, "weight must be a QuantizedWeight, not Tensor"),
        (lambda: LAYER(ROWS._replace(recipe="fp8")), ValueError, "recipe is 'fp8'"),
        (lambda: LAYER(ROWS._replace(scale=None)), TypeError, "weight.scale must be a tensor"),
        (lambda: LAYER(ROWS._replace(codes=ROWS.codes.float())), TypeError, "codes has dtype"),
        (lambda: LAYER(ROWS._replace(codes=ROWS.codes[0])), ValueError, "must be 2-D"),
        (lambda: LAYER(ROWS._replace(scale=ROWS.scale[1:])), ValueError, r"needs \[130, 1\]"),
        (lambda: LAYER(ROWS._replace(scale=ROWS.scale.to("meta"))), ValueError, "is on meta"),
        (lambda: LAYER(ROWS._replace(order=torch.arange(256))), ValueError, "recipe has none"),
        (lambda: LAYER(ROWS._replace(input_scale=torch.zeros(1))), ValueError, "must be positive"),
        (lambda: LAYER(FP4._replace(global_scale=None)), ValueError, "nvfp4 recipe needs one"),
        (
            lambda: LAYER(FP4._replace(scale=FP4.scale[:, :3], block_size=None)),
            ValueError,
            "must cut K, 256",
        ),
        (lambda: LAYER(ROWS, torch.ones(3)), ValueError, r"bias has shape \[3\]"),
        (lambda: LAYER(ROWS, activations="int8"), ValueError, "activations is 'int8'"),
        (lambda: Fp8Linear.from_quantized(FP4), ValueError, "recipe is 'nvfp4'"),
        (lambda: ExpertWeights.from_quantized(ROWS), ValueError, "must be 3-D"),
        (lambda: ExpertWeights.from_quantized([]), TypeError, "a list of one or more"),
        (lambda: ExpertWeights.from_quantized([ROWS, FP4]), ValueError, "expert 1 has another"),
        (lambda: weights.shard(BLOCKS, 0, 0, 65), ValueError, "cut only between its blocks of 128"),
        (lambda: weights.shard(ROWS, 2, 0, 1), ValueError, "dim is 2"),
        (lambda: weights.shard(ROWS, 0, 5, 131), ValueError, "to at most 130"),
        (lambda: weights.concatenate(ROWS), TypeError, "shards must be a list"),
        (lambda: weights.concatenate([ROWS, BLOCKS]), ValueError, "has the recipe groupwise"),
        (lambda: weights.concatenate([BLOCKS, BLOCKS]), ValueError, "only the last shard may"),
        (
            lambda: weights.concatenate([FP4, FP4._replace(global_scale=torch.ones(1))]),
            ValueError,
            "differ in their global_scale",
        ),
        (lambda: weights.empty("int4", 4, 48), ValueError, "needs a multiple of 32"),
        (lambda: weights.empty("mxfp4", 4, 32, zero_point=True), ValueError, "recipe has none"),
        (lambda: weights.empty("mxfp4", 4, 32, scale_dtype=torch.half), TypeError, "scale_dtype"),
        (lambda: weights.quantize(torch.ones(3)), ValueError, r"must be \[N, K\]"),
    ],
)
def test_errors(call, error, text):
    with pytest.raises(error, match=text):
        call()
