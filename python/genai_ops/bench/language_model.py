"""Measures a Hugging Face language model: decoding speed, weight memory and perplexity."""

import math
import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench.case import NotMeasured
from genai_ops.bench.text import WINDOW, longest_window, sample_text
from genai_ops.checkpoints import hub, schemes, skeleton
from genai_ops.nn.convert import is_quantized
from genai_ops.runtime.extras import require_transformers
from genai_ops.runtime.files import BadFileError
from genai_ops.weights.recipes import FORMATS

_PROMPT = "Explain in a few sentences why the sky is blue."


class Offline(NotMeasured):
    """The model is not in the local cache, and the hub is out of reach."""


@dataclass
class Generation:
    text: str
    tokens_per_second: float


def load(name: str) -> tuple[Any, Any]:
    """The tokenizer and the BF16 model, from the hub or a folder."""
    tokenizer, model = load_as_stored(name, torch.bfloat16)
    if is_quantized(model):
        raise NotMeasured(f"{name}: it is quantized already")
    return tokenizer, model


def load_as_stored(name: str, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, Any]:
    """The tokenizer and a causal language model, which may be quantized."""
    require_transformers(name)
    try:
        folder = hub.folder_of(name)
    except hub.UnreachableError as error:
        raise Offline(str(error)) from error
    except BadFileError as error:
        raise NotMeasured(str(error)) from error
    try:
        if schemes.read(folder):
            model = genai_ops.load_model(folder, dtype=dtype, device=device)
        else:
            kind, config, _ = skeleton.read_config(folder)
            options = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
            model, report = kind.from_pretrained(folder, config=config, **options)
            if report["missing_keys"]:
                raise ValueError(f"{min(report['missing_keys'])} is missing")
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(f"it is a {type(model).__name__}")
    except MemoryError:
        raise
    except Exception as error:  # Each file format that transformers reads has its own errors.
        raise NotMeasured(f"{name} does not load as a causal language model: {error}") from error
    return load_tokenizer(name), model.to(device)


def load_tokenizer(name: str) -> Any:
    """Only its own class knows which files a tokenizer needs, so it downloads by name."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # It makes one from no files.
            raise ValueError("its files are missing")
    except MemoryError:
        raise
    except Exception as error:
        raise NotMeasured(f"{name} has no tokenizer that loads: {error}") from error
    return tokenizer


def precision_of(model: Any) -> str:
    """Of the first quantized layer, as "FP8" or "INT8"."""
    return _precision(
        next(each.recipe for each in model.modules() if hasattr(each, "weight_scale"))
    )


def _precision(recipe: str) -> str:
    return "FP8" if FORMATS[recipe].is_fp8 else recipe.upper()


def quantized_copy(model: Any, recipe: str, activations: str | None = None) -> Any:
    quantized = genai_ops.quantize_model(deepcopy(model), recipe, activations=activations)
    if not is_quantized(quantized):
        raise NotMeasured(
            f"{type(model).__name__} has no nn.Linear layer to run in {_precision(recipe)}"
        )
    return quantized


def quantize_head(model: Any) -> None:
    try:
        genai_ops.quantize_head(model)
    except (TypeError, ValueError) as error:
        raise NotMeasured(str(error)) from error


def in_both_precisions(model: Any, recipe: str = "rowwise") -> dict[str, Any]:
    """A 4-bit model multiplies in integers."""
    quantized = quantized_copy(model, recipe, "int8" if FORMATS[recipe].bits == 4 else None)
    return {"BF16": model, precision_of(quantized): quantized}


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))


class _Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self, on_token: Callable[[], None]) -> None:
        self.times: list[float] = []
        self.on_token = on_token

    def put(self, _: Tensor) -> None:
        self.times.append(perf_counter())
        if len(self.times) > 1:  # The first is the prompt.
            self.on_token()

    def end(self) -> None:
        pass


@torch.inference_mode()
def generate(
    models: Mapping[str, Any],
    tokenizer: Any,
    tokens: int,
    rounds: int,
    on_token: Callable[[], None] = lambda: None,
) -> dict[str, Generation]:
    """Greedy decoding, with the models taking turns. The time for the prompt is left out."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": _PROMPT}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        prompt = tokenizer(_PROMPT, return_tensors="pt")
    speeds: dict[str, list[float]] = {name: [] for name in models}
    texts, greedily = {}, {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    for _ in range(rounds):
        for name, model in models.items():
            clock = _Clock(on_token)
            ids = model.generate(**prompt, **greedily, streamer=clock)
            speeds[name].append((tokens - 1) / (clock.times[-1] - clock.times[1]))
            texts[name] = tokenizer.decode(ids[0, -tokens:], skip_special_tokens=True)
    return {name: Generation(texts[name], median(speeds[name])) for name in models}


def sample_tokens(tokenizer: Any, count: int) -> Tensor:
    text = sample_text()
    return tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :count]


@torch.inference_mode()
def window_losses(
    model: Any, tokenizer: Any, windows: int, on_window: Callable[[], None] = lambda: None
) -> list[float]:
    losses, ids = [], sample_tokens(tokenizer, windows * WINDOW)
    for window in ids.split(longest_window(model.config), dim=1)[:windows]:
        losses.append(model(window, labels=window).loss.item())
        on_window()
    return losses


def perplexity(losses: list[float]) -> float:
    return math.exp(sum(losses) / len(losses))
