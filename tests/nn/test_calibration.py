"""Calibration gives each layer a fixed input scale, which is saved with it."""

import copy

import pytest
import torch
from torch import nn

from architectures import build
from genai_ops import load_model, quantize_model, save_model
from genai_ops.nn import Fp8Linear
from genai_ops.nn.calibration import input_moments
from models import distance, logits, names_of, tiny

IDS = torch.arange(3, 90, 7)[None]


@pytest.mark.parametrize(
    ("recipe", "largest"),
    [("rowwise", 448), ("tensorwise", 448), ("groupwise", 448), ("int8", 127)],
)
def test_the_scale_fits_the_largest_input(tmp_path, recipe, largest):
    model = nn.Sequential(nn.Dropout(), nn.Linear(8, 8))
    batches = iter([torch.full((2, 8), -7.0), {"input": torch.ones(3, 8)}, torch.ones(0, 8)])
    quantize_model(model, recipe, calibration=batches)
    assert (model[1].input_scale.item(), model[0].training) == (pytest.approx(7 / largest), True)

    floats = tiny()
    model = quantize_model(copy.deepcopy(floats), recipe, calibration=[IDS])
    assert distance(logits(model), logits(floats)) < 0.1
    save_model(model, tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))
    assert distance(logits(type(floats).from_pretrained(tmp_path)), logits(model)) < 0.05


@pytest.mark.filterwarnings("ignore:save_model")
def test_a_layer_that_is_stored_as_floats_keeps_its_scale(tmp_path):
    save_model(model := quantize_model(build("GPT2LMHeadModel"), calibration=[IDS]), tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))


def test_while_loading(tmp_path):
    (floats := tiny()).save_pretrained(tmp_path)
    model = load_model(tmp_path, recipe="rowwise", calibration=(each for each in [IDS]))
    quantize_model(floats, calibration=[IDS])
    for name in names_of(floats, Fp8Linear):
        ours, expected = (each.get_submodule(name).input_scale for each in (model, floats))
        assert ours.item() == pytest.approx(expected.item(), rel=0.2)


def test_a_layer_that_no_batch_reaches_stays_dynamic():
    with pytest.warns(UserWarning, match="does not reach .* such as 'model.vision_tower"):
        model = quantize_model(build("LlavaForConditionalGeneration"), calibration=[IDS])
    for name in names_of(model, Fp8Linear):
        assert (model.get_submodule(name).input_scale is not None) == ("language_model" in name)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "calibration has no batch"),
        (torch.ones(2, 8), "calibration is a Tensor, but must be a list"),
        (["Some text"], r"calibration\[0\] is a str"),
        ([torch.ones(8), torch.full((8,), torch.nan)], "gives 0 an input with NaN"),
    ],
)
def test_bad_batches_leave_the_model_whole(batches, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_model(model, calibration=batches)
    assert (type(model[0]), model[0]._forward_pre_hooks) == (nn.Linear, {})


def test_an_input_that_is_changed_in_place_has_moments_of_its_own():
    class Residual(torch.nn.Sequential):
        def forward(self, x):
            x += self[0](x)
            return self[1](x)

    model, x = Residual(torch.nn.Linear(32, 32), torch.nn.Linear(32, 4)), torch.randn(5, 32)
    moments = input_moments("", model, ["0", "1"], [x])
    torch.testing.assert_close(moments["1"][0], x.T @ x)
