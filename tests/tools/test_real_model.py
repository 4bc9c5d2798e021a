"""FP8 keeps a real language model's quality."""

import copy

import pytest
import torch

import genai_ops
from genai_ops import reference
from genai_ops.bench import language_model

pytestmark = pytest.mark.slow


class ReferenceLinear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.wq, self.w_scale = reference.quantize_fp8_row(linear.weight.detach())
        self.bias = linear.bias

    def forward(self, x):
        xq, x_scale = reference.quantize_fp8_row(x)
        return reference.f8f8bf16_rowwise(xq, self.wq, x_scale, self.w_scale, self.bias)


def test_perplexity(capsys):
    tokenizer, bf16 = language_model.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    fp8, slow = genai_ops.quantize_model(copy.deepcopy(bf16)), copy.deepcopy(bf16)
    for name, module in fp8.named_modules():
        if isinstance(module, genai_ops.nn.Fp8Linear):
            slow.set_submodule(name, ReferenceLinear(slow.get_submodule(name)))
    models = {"BF16": bf16, "FP8": fp8, "reference": slow}
    scores = {
        name: language_model.perplexity(model, tokenizer, 8) for name, model in models.items()
    }
    with capsys.disabled():
        print("\nperplexity:", ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))
    assert scores["FP8"] != scores["BF16"]
    assert scores["FP8"] == pytest.approx(scores["BF16"], rel=0.04)
    assert scores["FP8"] == pytest.approx(scores["reference"], rel=0.005)
