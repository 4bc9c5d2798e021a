"""Fusing and a quantized head keep a real language model's quality."""

import pytest
import torch

import genai_ops
from genai_ops.bench import language_model
from genai_ops.bench.language_model import perplexity, window_losses

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "windows"), [("135M", 2), pytest.param("360M", 8, marks=pytest.mark.exhaustive)]
)
def test_the_head_costs_under_half_a_percent(size, windows):
    """The other layers stay in fp32, since their rounding would move the figure by as much."""
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    tokenizer, model = language_model.load_as_stored(name, torch.float32)
    before = perplexity(window_losses(model, tokenizer, windows))
    after = perplexity(window_losses(genai_ops.quantize_head(model), tokenizer, windows))
    assert 0 < abs(after / before - 1) < 0.005


def test_fusing_changes_the_perplexity_by_less():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = language_model.load_tokenizer(name)
    model = genai_ops.load_model(name, recipe="weight-only")
    before = perplexity(window_losses(model, tokenizer, 2))
    assert not genai_ops.unfused_blocks(genai_ops.accelerate(model))
    assert perplexity(window_losses(model, tokenizer, 2)) == pytest.approx(before, rel=0.005)
