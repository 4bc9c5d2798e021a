"""Each architecture converts, runs, saves and loads, here and in transformers, or says why not."""

import copy
import re
import warnings
from functools import partial

import pytest
import torch
import transformers

from architectures import CAUSAL, EXPERTS, NOT_BUILT, OTHERS, VOCABULARY, build, logits
from genai_ops import (
    GenAIOpsConfig,
    accelerate,
    load_model,
    quantize_head,
    quantize_model,
    save_model,
    skipped_layers,
)
from genai_ops.cli import main
from genai_ops.nn import Fp8Experts, QuantizedLinear
from genai_ops.nn.convert import swap_in
from models import dequantized, distance, widened

ONE_OF_EACH_KIND = (
    "FalconForCausalLM",  # A subclass of Linear.
    "GPT2LMHeadModel",  # Conv1D.
    "GptOssForCausalLM",  # Transposed and interleaved experts, with biases.
    "GraniteMoeForCausalLM",  # Experts that transformers reads only as one tensor.
    "HrmTextForCausalLM",  # Layers that are stored fused.
    "JambaForCausalLM",  # A parent reads dt_proj.weight.
    "Llama4ForCausalLM",  # Experts that take every token.
    "LlavaForConditionalGeneration",  # Images.
    "LongcatFlashForCausalLM",  # A parent reads its router's weight.
    "MambaForCausalLM",
    "RwkvForCausalLM",  # It rescales weights in place.
    "WhisperForCausalLM",  # A tied head with another name.
    "Zamba2ForCausalLM",  # Layers that share weights.
)
UNREADABLE = {"InklingForConditionalGeneration"}


def simulated(floats, model):
    """The float model, which rounds where `model` does. Its weights stay as they were."""
    twin = copy.deepcopy(floats)
    for name, layer in model.named_modules():
        if isinstance(layer, Fp8Experts):
            swap_in(twin, name, layer)
        elif isinstance(layer, QuantizedLinear):
            twin.get_submodule(name).forward = partial(rounded, twin.get_submodule(name))
    return twin


def rounded(layer, x):
    weight = layer.weight.T if isinstance(layer, transformers.Conv1D) else layer.weight
    return QuantizedLinear.from_float(linear_of(weight, layer.bias))(x)


def linear_of(weight, bias):
    linear = torch.nn.Linear(*weight.shape[::-1], device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(weight.detach()), bias
    return linear


def check_experts(floats, model):
    """Against transformers' own, each of which has its own code for the activation."""
    twin = widened(model, floats)
    for name, layer in model.named_modules():
        if isinstance(layer, Fp8Experts) and layer.kind.takes_routing:
            x = torch.randn(9, layer.up_proj.in_features) * 8
            given = x, torch.rand(9, layer.num_experts).argsort()[:, :2], torch.rand(9, 2)
            with torch.no_grad():
                assert distance(layer(*given), twin.get_submodule(name)(*given)) < 0.1


def every(names):
    return [
        pytest.param(name, marks=[] if name in ONE_OF_EACH_KIND else [pytest.mark.exhaustive])
        for name in sorted(names)
    ]


@pytest.mark.parametrize("name", every({*CAUSAL, *OTHERS} - NOT_BUILT.keys()))
def test_an_architecture(name, tmp_path):
    floats = build(name)
    floats.save_pretrained(tmp_path / "float")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = quantize_model(copy.deepcopy(floats))
        save_model(model, tmp_path / "ours")
        expected = logits(model)
        loaded = load_model(tmp_path / "ours")
    said = " ".join(str(each.message) for each in caught)
    assert "reads the weight" not in said
    assert "widened" not in said
    assert ("cannot read" in said) == (name in UNREADABLE)
    # A tiny random model can magnify FP8's rounding, so that is compared with the same rounding.
    assert torch.equal(expected, logits(simulated(floats, model)))
    check_experts(floats, model)
    assert 0 < distance(expected, logits(floats)) < 0.5
    assert model.num_parameters() == floats.num_parameters() == loaded.num_parameters()
    layers = [each for each in model.modules() if isinstance(each, QuantizedLinear)]
    assert not {EXPERTS, VOCABULARY} & {each.out_features for each in layers}
    assert "nothing has quantized it" not in skipped_layers(model).values()

    assert torch.equal(logits(loaded), expected)
    streamed = type(floats).from_pretrained(
        tmp_path / "float", quantization_config=GenAIOpsConfig()
    )
    assert torch.equal(logits(streamed), expected)
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "converted")]) == 0
    assert torch.equal(logits(load_model(tmp_path / "converted")), expected)

    for folder in () if name in UNREADABLE else ("ours", "converted"):
        theirs, report = type(floats).from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        assert distance(logits(theirs), expected) < 2 * distance(expected, logits(floats)) + 0.01
        for key, weight in dequantized(model):  # Running it has made transformers widen these.
            if "Llama4" in name and ".experts." in key:  # It has made a layer of each.
                continue
            tolerance = 1e-6 if folder == "ours" else 0.05  # The command copies some floats.
            assert (theirs.get_parameter(key) - weight).norm() <= tolerance * weight.norm()


@pytest.mark.filterwarnings("ignore:save_model", "ignore:quantize_model")
@pytest.mark.parametrize("name", every({*CAUSAL, *OTHERS} - NOT_BUILT.keys()))
def test_accelerating_an_architecture_and_quantizing_its_head(name, tmp_path):
    model = quantize_model(build(name), "weight-only")
    expected = logits(model)
    assert distance(logits(accelerate(model)), expected) < 0.003
    try:
        quantize_head(model)
    except (TypeError, ValueError) as error:
        assert re.search("no output head|is read by|must be a plain", str(error))  # noqa: PT017
        return
    assert distance(found := logits(model), expected) < 0.1
    save_model(model, tmp_path)
    assert distance(logits(load_model(tmp_path, accelerate=True)), found) < 0.003


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NOT_BUILT)
def test_what_is_left_out_does_not_run_in_transformers_either(name):
    assert hasattr(transformers, name)
    with pytest.raises(Exception, match=NOT_BUILT[name]):
        logits(build(name))
