"""A derivative through a quantized layer is that of its dequantized weight, or an error."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from genai_ops import quantize_model
from genai_ops.nn import ALL_RECIPES, Fp8Experts, QuantizedLinear
from genai_ops.weights.recipes import FORMATS
from models import cosine, distance, tiny


def layer_and_weight(recipe, **state):
    linear = nn.Linear(288, 150)
    linear.weight.data *= torch.rand(150, 1) + torch.rand(288)
    layer = QuantizedLinear.from_float(linear, recipe)
    layer.load_state_dict(layer.state_dict() | state)
    weight = layer.dequantize()
    assert distance(weight, linear.weight.detach()) < 2 ** -(3 if FORMATS[recipe].bits == 4 else 4)
    return layer, weight


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("shape", [(288,), (2, 3, 288), (0, 288)])
def test_the_input_and_the_bias(recipe, shape):
    (layer, weight), x = layer_and_weight(recipe), torch.randn(shape, requires_grad=True)
    layer.bias.requires_grad_()
    (y := layer(x)).backward(given := torch.randn(y.shape))
    with torch.no_grad():
        assert torch.equal(y, layer(x))
    torch.testing.assert_close(x.grad, given @ weight)
    layer(x.detach()).backward(given)
    torch.testing.assert_close(layer.bias.grad, 2 * given.reshape(-1, 150).sum(0))


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        ("rowwise", "input_scale", 1 / 448),
        ("groupwise", "input_scale", 1 / 448),
        ("int8", "input_scale", 1 / 127),
        ("rowwise", "input_scale_ub", 1.0),
    ],
)
def test_an_input_that_is_clipped_has_none(recipe, name, value):
    layer, weight = layer_and_weight(recipe, **{name: torch.tensor([value])})
    x = torch.randn(4, 288, requires_grad=True)
    layer(x).backward(given := torch.randn(4, 150))
    torch.testing.assert_close(x.grad, (given @ weight) * (x.abs() <= 1))


def test_nothing_the_size_of_a_float_weight_or_an_input_is_kept():
    (layer, _), kept = layer_and_weight("rowwise"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(torch.randn(4, 288, requires_grad=True))
    assert [id(each) for each in kept] == [id(layer.packed_weight), id(layer.weight_scale)]


def test_a_second_derivative():
    (layer, weight), x = layer_and_weight("weight-only"), torch.randn(288, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x).square().sum() / 2, x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    torch.testing.assert_close(second, (weight.T @ weight).sum(0))


@pytest.mark.parametrize("state", [{}, {"input_scale": torch.ones(1)}])
def test_other_derivatives_are_refused(state):
    (layer, _), x = layer_and_weight("rowwise", **state), torch.randn(2, 288)
    with pytest.raises(NotImplementedError, match="Fp8Linear has no forward-mode derivative"):
        torch.func.jvp(layer, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.grad(lambda x: layer(x).sum())(x)
    layer.weight_scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient with respect to weight_scale"):
        layer(x).sum().backward()


@pytest.mark.parametrize("state", [{}, {"input_scale": torch.ones(1)}])
def test_compiled_and_exported(state):
    (layer, weight), x = layer_and_weight("rowwise", **state), torch.randn(2, 288)
    x.requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for function in (compiled, torch.export.export(layer, (x,)).module()):
        torch.testing.assert_close(
            torch.autograd.grad(function(x).sum(), x)[0], weight.sum(0).expand(2, -1)
        )


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
@pytest.mark.parametrize("recipe", ["rowwise", "groupwise"])
def test_backward_through_inputs_embeds(family, recipe):
    def gradient(model):
        x = embeds.clone().requires_grad_()
        model(inputs_embeds=x, labels=torch.arange(12)[None]).loss.backward()
        return x.grad

    floats, embeds = tiny(family, initializer_range=0.05), torch.randn(1, 12, 64) / 20
    assert cosine(gradient(quantize_model(copy.deepcopy(floats), recipe)), gradient(floats)) > 0.98


@pytest.mark.parametrize("recipe", ["rowwise", "groupwise"])
def test_experts(recipe):
    floats = tiny("Qwen3Moe").model.layers[0].mlp.experts
    chosen, given, found = torch.rand(9, 4).argsort()[:, :2], torch.randn(9, 64), []
    inputs = [torch.randn(9, 64, requires_grad=True), torch.rand(9, 2, requires_grad=True)]
    for experts in (Fp8Experts.from_float(floats, recipe), floats):
        found.append(torch.autograd.grad(experts(inputs[0], chosen, inputs[1]), inputs, given))
    assert max(map(distance, *found)) < 0.15
