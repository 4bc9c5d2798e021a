"""quantize_model swaps the right layers, or none."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn

from genai_ops import load_model, quantize_model
from genai_ops.nn import ALL_RECIPES, Fp8Experts, Fp8Linear, QuantizedExperts, QuantizedLinear
from genai_ops.weights.recipes import RECIPES
from models import (
    MOE_FAMILIES,
    distance,
    logits,
    names_of,
    reference_experts,
    reference_linear,
    tiny,
)


def assert_near(actual, expected, bits=4):
    # e4m3 keeps four significant bits of each operand, and a 4-bit weight has about three.
    assert 0 < (actual - expected).norm() / expected.norm() < 2 * 2**-bits


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@torch.no_grad()
def test_a_language_model(recipe):
    model, ids = tiny(), torch.randint(100, (2, 12))
    expected = model(ids).logits
    assert quantize_model(model, recipe) is model
    assert names_of(model, nn.Linear) == ["lm_head"]
    kind = Fp8Linear if recipe in RECIPES else QuantizedLinear
    assert {model.get_submodule(name).recipe for name in names_of(model, kind)} == {recipe}
    assert_near(model(ids).logits, expected, 3 if recipe.endswith("4") else 4)


@pytest.mark.parametrize(
    ("skip", "left"),
    [((), 0), ("lm_head", 1), (["layers.1"], 7), (["q_proj", "mlp"], 8), (["*_attn"], 8)],
)
def test_skip(skip, left):
    assert len(names_of(quantize_model(tiny(), skip=skip), nn.Linear)) == left


def test_warns_of_a_skip_that_matches_nothing_and_of_nothing_to_do():
    with pytest.warns(UserWarning, match="'proj' matches nothing"):
        quantize_model(tiny(), skip=["proj"])
    with pytest.warns(UserWarning, match="no nn.Linear layer to convert"):
        quantize_model(nn.Sequential(nn.ReLU()))


def test_a_shared_layer_stays_shared():
    shared = nn.Linear(8, 8)
    model = quantize_model(nn.Sequential(shared, nn.ReLU(), shared))
    assert isinstance(model[0], Fp8Linear)
    assert model[0] is model[2]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_own_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    x, mask = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    expected = model(x, src_key_padding_mask=mask)
    assert_near(quantize_model(model)(x, src_key_padding_mask=mask), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda linear: linear.double(), "1.weight has dtype torch.float64"),
        (lambda linear: linear.weight.data[0].fill_(torch.nan), "1.weight holds NaN"),
        (lambda linear: linear.register_forward_hook(print), "1 has hooks"),
    ],
)
def test_one_bad_layer_leaves_the_model_whole(spoil, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    spoil(model[1])
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_model(model)
    assert names_of(model, nn.Linear) == ["0", "1"]


def test_a_bare_layer_is_refused():
    with pytest.raises(TypeError, match=r"use Fp8Linear\.from_float"):
        quantize_model(nn.Linear(4, 4))


def test_skip_must_hold_names():
    with pytest.raises(TypeError, match="skip must hold names, not NoneType"):
        quantize_model(tiny(), skip=None)


@torch.no_grad()
def test_t5_keeps_the_layers_whose_dtype_it_reads():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_ff=64, num_layers=1, num_heads=2)
    model, ids = transformers.T5EncoderModel(config).eval(), torch.randint(50, (1, 6))
    expected = model(ids).last_hidden_state
    assert_near(quantize_model(model)(ids).last_hidden_state, expected)


def test_warns_when_most_weights_are_out_of_reach():
    with pytest.warns(UserWarning, match=r"most weights .* such as those of '0' \(Conv1d\)"):
        quantize_model(nn.Sequential(nn.Conv1d(32, 32, 3), nn.Linear(4, 4)))


def test_save_pretrained_keeps_the_scales(tmp_path):
    model = copy.deepcopy(quantize_model(tiny()))
    model.save_pretrained(tmp_path, max_shard_size="90KB", state_dict=None)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert torch.equal(logits(load_model(tmp_path)), logits(model))
    with pytest.raises(TypeError, match="a quantized model takes no push_to_hub"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    restored = quantize_model(tiny())
    restored.load_state_dict(model.state_dict())
    assert torch.equal(logits(restored), logits(model))


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("recipe", ["rowwise", "groupwise"])
def test_a_mixture_of_experts_matches_its_reference(family, recipe):
    floats = tiny(family)
    before, model = logits(floats), quantize_model(copy.deepcopy(floats), recipe)
    assert names_of(model, Fp8Experts)
    for name in names_of(model, Fp8Experts):
        floats.get_submodule(name).forward = partial(
            reference_experts, recipe, floats.get_submodule(name)
        )
    for name in names_of(model, Fp8Linear):
        floats.get_submodule(name).forward = partial(
            reference_linear, recipe, floats.get_submodule(name).weight
        )
    # A sum that rounds the other way can move a later code, but FP8 itself moves far more.
    assert distance(logits(model), logits(floats)) < distance(logits(floats), before) / 10


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_experts_take_every_recipe(recipe):
    model = quantize_model(tiny("Qwen3Moe"), recipe)
    assert len(names_of(model, Fp8Experts if recipe in RECIPES else QuantizedExperts)) == 2
    assert isinstance(model.model.layers[0].self_attn.q_proj, QuantizedLinear)
