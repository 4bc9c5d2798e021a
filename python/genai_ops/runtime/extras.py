"""Packages that only some features need."""

import importlib
import sys
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from packaging.version import Version
from torch import nn

OLDEST_TRANSFORMERS = "5.27"


class OldTransformersError(ImportError):
    """The kernels work beside any transformers, but the model functions do not."""


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}; run `pip install 'genai-ops[{extra}]'`", name=error.name
        ) from error


def require_transformers(caller: str) -> None:
    try:
        found = version("transformers")
    except PackageNotFoundError:
        found = ""
    if not found or Version(found).release < Version(OLDEST_TRANSFORMERS).release:
        raise OldTransformersError(
            f"{caller}: this needs transformers {OLDEST_TRANSFORMERS} or later, but "
            f"{found or 'none'} is installed; run `pip install --upgrade transformers`"
            + ", under Python 3.11 or later"
            * (sys.version_info < (3, 11)),
            name="transformers",
        )


def require_transformers_for(caller: str, model: object) -> None:
    """A plain torch module needs none."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    kinds = {kind for module in modules for kind in type(module).__mro__}
    if any(kind.__module__.startswith("transformers.") for kind in kinds):
        require_transformers(caller)
