"""MkDocs's hook. It replaces each `<!-- generated: NAME -->` in a page with text from the code."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))  # MkDocs loads this file by its path.

import genai_ops
from genai_ops import ops
from genai_ops.ops.registry import DECLARED
from tools import support
from tools.rows import ROOT


def _entry(title: str, value: Any) -> str:
    """A directive for mkdocstrings, which reads the docstring where the object is defined."""
    path = f"{value.__module__}.{value.__qualname__}"
    return f"::: {path}\n    options:\n      heading: {title}\n      toc_label: {title}\n"


def _reference(module: str, names: Iterable[str] | None = None) -> str:
    home = import_module(module)
    members = {name: getattr(home, name) for name in sorted(names or home.__all__)}
    return "\n".join(
        _entry(f"{module}.{name}", value)
        for name, value in members.items()
        if inspect.isclass(value) or inspect.isfunction(value)
    )


def _layer_ops() -> str:
    named = {name: each for name, each in DECLARED.items() if each.__name__ == f"_{name}"}
    return "\n".join(_entry(f"torch.ops.genai_ops.{name}", named[name]) for name in sorted(named))


_OPS = vars(ops)["__all__"]
_TEXTS: dict[str, Callable[[], str]] = {
    "support table": support.table,
    "functions": lambda: _reference("genai_ops", set(genai_ops.__all__) - set(_OPS)),
    "ops": lambda: _reference("genai_ops", _OPS),
    "layer ops": _layer_ops,
    "C header": lambda: f"```c\n{(ROOT / 'include/genai_ops/genai_ops.h').read_text()}```",
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    def text(match: re.Match[str]) -> str:
        return _reference(match[1]) if match[1].startswith("genai_ops.") else _TEXTS[match[1]]()

    return re.sub(r"^<!-- generated: (.*) -->$", text, markdown, flags=re.M)
