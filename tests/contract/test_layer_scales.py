"""Layers with the input scales and blocks that checkpoints bring, and experts."""

import copy
import pickle

import pytest
import torch

import genai_ops
from genai_ops.nn import Fp8Experts, Fp8Linear
from models import distance, reference_experts, tiny
from support import BF16, E4M3, assert_same, ceil_div, integers, powers_of_two

pytestmark = [pytest.mark.best_cpu_only, pytest.mark.kernels("gemm", "quantize")]


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("extra", ["input_scale", "input_scale_ub"])
@pytest.mark.parametrize(
    ("recipe", "block"),
    [
        ("rowwise", (1, 320)),
        ("tensorwise", (70, 320)),
        ("groupwise", (128, 128)),
        ("groupwise", (24, 64)),
    ],
)
def test_a_fixed_or_capped_input_scale(backend, recipe, block, extra, dtype):
    options = {"block_size": block} if recipe == "groupwise" else {}
    layer, x = Fp8Linear(300, 70, recipe=recipe, **options), integers(2, 3, 300, dtype=dtype)
    weight, scale = (
        integers(70, 300),
        powers_of_two(ceil_div(70, block[0]), ceil_div(300, block[1])),
    )
    # Either way the input saturates at the same power of two times the format's largest number.
    largest = torch.finfo(genai_ops.default_fp8(x.device)).max
    given, top = (
        (2.0**-7, 3.5 if largest == 448 else 3.75)
        if extra == "input_scale"
        else (largest / 128,) * 2
    )
    bias = integers(70, dtype=torch.float32)
    layer.load_state_dict(
        {"weight": weight, "weight_scale": scale, "bias": bias, extra: torch.tensor(given)}
    )
    values = (
        weight.float()
        * scale.repeat_interleave(block[0], 0)[:70].repeat_interleave(block[1], 1)[:, :300]
    )
    expected = (x.float().clamp(-top, top) @ values.T + bias).to(dtype)
    for each in (layer, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).half().float()):
        assert_same(each(x), expected)
    assert layer.state_dict()[extra].tolist() == [given]
    assert layer(x[:0]).shape == (0, 3, 70)


def experts_of(recipe):
    floats = tiny("Qwen3Moe", num_hidden_layers=1, hidden_size=192).model.layers[0].mlp.experts
    return floats.requires_grad_(False), Fp8Experts.from_float(floats, recipe)


def routed(tokens):
    # Expert 2 gets nothing, and 4 is no expert.
    chosen = torch.tensor([0, 1, 3, 4])[torch.rand(tokens, 4).argsort()[:, :2]]
    return torch.randn(tokens, 192).to(BF16), chosen, torch.rand(tokens, 2)


@pytest.mark.parametrize("recipe", ["rowwise", "groupwise"])
def test_experts_match_their_reference(backend, recipe):
    (floats, experts), (x, chosen, weights) = experts_of(recipe), routed(9)
    expected = reference_experts(recipe, floats, x, chosen, weights)
    with genai_ops.use_fp8(E4M3):
        assert distance(experts(x, chosen, weights), expected) < 2**-7
    assert distance(experts(x, chosen, weights), expected) < 0.1
    assert experts(*routed(0)).shape == (0, 192)


def test_experts_are_saved_in_one_form(backend):
    (floats, experts), inputs = experts_of("rowwise"), routed(5)
    expected, state = experts(*inputs), experts.state_dict()
    assert state["up_proj.weight"].dtype == E4M3
    # The second is what a quantized model's state dict held while its experts stayed float.
    for saved in (state, floats.state_dict()):
        other = experts_of("rowwise")[1]
        other.load_state_dict(saved)
        assert_same(pickle.loads(pickle.dumps(other.half()))(*inputs), expected)
    with pytest.raises(RuntimeError, match=r"loads only with up_proj\.weight_scale"):
        other.load_state_dict({"up_proj.weight": state["up_proj.weight"]}, strict=False)
