"""Whole models against llama.cpp: decoding a token, and reading a prompt."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench import language_model, llama_cpp_peer
from genai_ops.bench.case import Case, NotMeasured, Run, Work, relative_error
from genai_ops.bench.devices import Device
from genai_ops.weights.recipes import FORMATS

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")}
RECIPES = ("rowwise", "int8", "int4")
BF16 = "the BF16 model"
_STEPS = 16
"""Decoding goes back to where it began after so many tokens."""
Read = Callable[[list[int], int], Tensor]
"""Replaces a sequence's tokens from a position on, and gives the logits after the last."""

_floats = lru_cache(1)(language_model.load)


@lru_cache(1)
def _ours(name: str, recipe: str) -> Any:
    activations = "int8" if FORMATS[recipe].bits == 4 else None
    return genai_ops.load_model(
        name, recipe=recipe, activations=activations, quantize_head=True, accelerate=True
    )


def _reader_of(model: Any) -> Read:
    cache, length = None, 0

    def read(tokens: list[int], start: int) -> Tensor:
        nonlocal cache, length
        if cache is not None and 0 < start < length:
            cache.crop(start - length)
        result = model(torch.tensor([tokens]), cache=cache if start else None, logits_to_keep=1)
        cache, length = result.cache, start + len(tokens)
        return result.logits

    return read


def _decoding(read: Read, tokens: list[int]) -> Run:
    prompt = len(tokens) - _STEPS
    read(tokens[:prompt], 0)
    positions = cycle(range(prompt, len(tokens)))
    return lambda: read([tokens[at := next(positions)]], at)


def _prompt(read: Read, tokens: list[int]) -> Run:
    return partial(read, tokens[:-_STEPS], 0)


def race(
    task: Callable[[Read, list[int]], Run], name: str, recipe: str, work: Work, device: Device
) -> Case:
    """One sequence, whose prompt has K tokens."""
    if device.backend != "cpu":
        raise NotMeasured("whole models are timed only on the CPU")
    if work.shape.m != 1:
        raise NotMeasured(f"M is {work.shape.m}, but a race has one sequence")
    tokenizer, floats = _floats(name)
    length, longest = work.shape.k + _STEPS, floats.config.max_position_embeddings
    if length > longest:
        raise NotMeasured(f"K is {work.shape.k}, but must be at most {longest - _STEPS}")
    device.require_memory(2 * language_model.weight_bytes(floats) + length * 2**20)
    tokens = language_model.sample_tokens(tokenizer, length)[0].tolist()
    ours, file_type = _ours(name, recipe), f"Q{FORMATS[recipe].bits}_0"

    def llama_cpp() -> Run:
        return task(llama_cpp_peer.Sequence(floats, name, file_type, length).read, tokens)

    peers: dict[str, Callable[[], Run]] = {
        f"{llama_cpp_peer.NAME} {file_type}": llama_cpp,
        BF16: lambda: task(_reader_of(floats), tokens),
    }
    error = partial(relative_error, expected=peers[BF16]()())
    size = language_model.weight_bytes(ours)
    return Case(task(_reader_of(ours), tokens), peers, error, size, size, tolerance=0.6)


CASES: dict[str, Callable[[Work, Device], Case]] = {
    f"{label}-{size}-{recipe}": partial(race, task, MODELS[size], recipe)
    for (label, task), size, recipe in product(
        (("decoding", _decoding), ("prompt", _prompt)), MODELS, RECIPES
    )
}
