"""Text for scoring or calibrating a model, cut into windows of tokens."""

import io
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from genai_ops.runtime.files import BadFileError, read_limited

WINDOW = 512
"""The most tokens in a window."""
LARGEST_MIB = 64
_CHAPTERS = ("objects", "execmodel", "exceptions", "types", "compound", "specialnames")
_MOST_CHARACTERS_IN_A_TOKEN = 32


def sample_text() -> str:
    """Chapters of the Python language reference, which every Python carries."""
    return "\n".join(topics[name] for name in _CHAPTERS)


def read_text(path: Path) -> str:
    data = read_limited(path := path.expanduser(), LARGEST_MIB)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise BadFileError(f"{path}: it is not Unicode text; save it as UTF-8: {error}") from None
    if "\0" in text:
        raise BadFileError(f"{path}: it has a NUL character, so it is not plain text")
    if not text.strip():
        raise BadFileError(f"{path}: it holds no text")
    return text.strip()


def longest_window(config: Any) -> int:
    # Some models spend two positions on padding. Those with no limit give None, 0 or -1.
    positions = (getattr(config.get_text_config(), "max_position_embeddings", None) or 0) - 2
    return min(WINDOW, positions) if positions > 1 else WINDOW


def windows(tokenizer: Any, config: Any, text: str, most_tokens: int) -> list[Tensor]:
    """Each is [1, tokens], and starts as the tokenizer starts any text."""
    text = text[: most_tokens * _MOST_CHARACTERS_IN_A_TOKEN]
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:most_tokens]
    starts = tokenizer.bos_token_id, tokenizer.cls_token_id
    start = [each for each in tokenizer("").input_ids[:1] if each in starts]
    config = config.get_text_config()
    if ids and max(ids) >= getattr(config, "vocab_size", max(ids) + 1):
        raise BadFileError(
            f"{tokenizer.name_or_path}: its tokenizer gives {max(ids)}, "
            f"but the model has only {config.vocab_size} tokens"
        )
    step = longest_window(config) - len(start)
    return [torch.tensor([start + ids[first : first + step]]) for first in range(0, len(ids), step)]
