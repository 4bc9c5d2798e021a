"""A shape as a user gives it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from genai_ops.bench.case import Shape

LARGEST_SIZE = 10**12 - 1


class Entry(NamedTuple):
    label: str
    shape: Shape
    groups: int = 0
    """Experts, or matrices of a batch, where the source has them."""


class MoeEntry(NamedTuple):
    """A whole mixture-of-experts layer. Its shape is the tokens, the inner size and the width."""

    label: str
    shape: Shape
    groups: int
    top_k: int
    has_gate: bool = True
    op: str = "fused_moe"
    """For the weights' type, where the source has one."""


class Layer(NamedTuple):
    """A model's weight, or one of each of its experts."""

    label: str
    n: int
    k: int
    groups: int = 0


def for_tokens(layers: Iterable[Layer], tokens: Sequence[int]) -> list[Entry]:
    return [Entry(label, Shape(m, n, k), groups) for label, n, k, groups in layers for m in tokens]


def experts_for_tokens(
    layers: Iterable[Layer], top_k: object, tokens: Sequence[int]
) -> list[MoeEntry]:
    """Those of a model, from the weights of its experts."""
    of_experts = [each for each in layers if each.groups]
    found = []
    for down in of_experts:
        if re.search(r"(down\w*|w2|wo|output_linear)$", down.label):
            rows = sum(
                each.n
                for each in of_experts
                if each is not down
                and each.groups == down.groups
                and each.k == down.n
                and each.n in (down.k, 2 * down.k)
            )
            found.append((down.k, down.n, down.groups, rows > down.k))
    if not found:
        raise ShapeError("the model has no experts")
    chosen = size(top_k, "the count of experts for each token")
    return [
        MoeEntry("", Shape(m, inner, width), count, chosen, has_gate)
        for inner, width, count, has_gate in dict.fromkeys(found)
        for m in tokens
    ]


class ShapeError(ValueError):
    """Says where a shape is wrong, and why."""


def size(value: object, name: str) -> int:
    """From a number, or from the ways in which people and spreadsheets write a whole one."""
    text = unicodedata.normalize("NFKC", str(value)).strip().removeprefix("'")
    # An exponent will do only if the spreadsheet has rounded no digit away.
    written = re.fullmatch(r"([1-9])[.,]?([0-9]*?)[eE]\+?0?([0-9])", text)
    if written and len(written[2]) >= (places := int(written[3])):
        text = f"{written[1]}{written[2][:places]}.{written[2][places:].rstrip('0') or 0}"
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise ShapeError(
            f"{name} is {text!r}, whose point may or may not mark thousands; write digits only"
        )
    found = re.fullmatch(
        r"\+?([0-9]{1,3}([,.\s'’_])[0-9]{3}(?:\2[0-9]{3})*|[0-9]{1,20})(?:[.,]00?)?", text
    )
    if found and 1 <= (number := int(re.sub(r"[^0-9]", "", found[1]))) <= LARGEST_SIZE:
        return number
    raise ShapeError(
        f"{name} is {text[:40]!r}, but must be a whole number from 1 to 10^12 - 1, in digits"
    )


def parse_mnk(text: str) -> Shape | None:
    """None if the text is not three things with an x between them."""
    parts = re.split(r"(?<=[0-9])\s*[xX×*]\s*(?=[-+0-9])", text.strip())
    if len(parts) != 3 or not re.match(r"[-+]?[0-9]", parts[0]):
        return None
    return Shape(*(size(part, name) for part, name in zip(parts, "MNK", strict=True)))
