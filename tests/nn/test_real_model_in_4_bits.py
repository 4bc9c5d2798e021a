"""The int4 recipe keeps a real language model closer to its float form than GGUF's Q4_0 does."""

import copy

import gguf
import pytest
import torch

from genai_ops import quantize_model
from genai_ops.bench import language_model, quality
from genai_ops.nn import QuantizedLinear
from genai_ops.nn.convert import set_activations
from models import names_of

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

WINDOW, SCORED, FOR_CALIBRATION = 512, 8, 16
Q4_0 = gguf.GGMLQuantizationType.Q4_0


def test_divergence_against_q4_0(capsys):
    tokenizer, floats = language_model.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    floats.float()  # The same weights, which torch multiplies much faster.
    tokens = language_model.sample_tokens(tokenizer, (SCORED + FOR_CALIBRATION) * WINDOW)
    windows = list(tokens.split(WINDOW, 1))

    def divergence(name, model):
        found = quality.measure(model, floats, windows[:SCORED], lambda: None)
        change = found.perplexity / found.reference_perplexity - 1
        with capsys.disabled():
            print(f"\n{name}: KL {found.divergence:.4f}, {change:+.1%}, {found.agreement:.1%}")
        return found.divergence

    model = quantize_model(copy.deepcopy(floats), "int4")
    layers = names_of(model, QuantizedLinear)
    for layer in map(model.get_submodule, layers):
        bits = 8 * sum(each.nbytes for each in layer.buffers())
        assert bits <= 4.5 * layer.in_features * layer.out_features
    plain = [divergence("int4", model)]
    set_activations("", model, "int8")
    plain.append(divergence("int4, int8 activations", model))

    model = quantize_model(copy.deepcopy(floats), "int4", calibration=windows[SCORED:])
    calibrated = [divergence("calibrated", model)]
    set_activations("", model, "int8")
    calibrated.append(divergence("calibrated, int8 activations", model))

    model = copy.deepcopy(floats)
    for layer in map(model.get_submodule, layers):
        blocks = gguf.quantize(layer.weight.detach().numpy(), Q4_0)
        layer.weight.data = torch.from_numpy(gguf.dequantize(blocks, Q4_0))
    theirs = divergence("Q4_0", model)
    assert max(plain) <= theirs
    assert max(calibrated) <= 0.4 * theirs
