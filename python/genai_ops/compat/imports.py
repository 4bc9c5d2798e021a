"""Extends a package whenever it is imported, since importing it here would take seconds."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Extend = Callable[[ModuleType], None]


def when_imported(name: str, extend: Extend) -> None:
    if name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False):
        extend(sys.modules[name])
    else:
        sys.meta_path.insert(0, _OnImport(name, extend))


class _OnImport:
    def __init__(self, name: str, extend: Extend) -> None:
        self.name, self.extend, self.is_searching = name, extend, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.extend(module)

            spec.loader = copy.copy(spec.loader)
            vars(spec.loader)["exec_module"] = exec_module
        return spec
