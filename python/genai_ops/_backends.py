"""The back ends: shared libraries that load on first use."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from genai_ops import _core


@dataclass
class Library:
    """A back end that may or may not be usable here."""

    path: Path
    device_type: str
    limit: str | None = None
    """The best instruction set that it may use. None leaves that to GENAI_OPS_ISA."""

    @cached_property
    def loaded(self) -> _core.Backend | str:
        """The back end, or the reason why it is unavailable."""
        limit = self.limit or os.environ.get("GENAI_OPS_ISA", "").strip().lower()
        try:
            backend = _core.open_backend(str(self.path), limit)
        except OSError as error:
            return f"its library does not load ({error}); reinstall genai-ops to rebuild it"
        except ValueError as error:
            return f"with GENAI_OPS_ISA={limit}, {error}" if limit else str(error)
        if not backend.threaded:
            warnings.warn(
                "genai_ops was built without OpenMP, so its CPU kernels use one thread",
                stacklevel=1,
            )
        return backend


LIBRARIES = {"cpu": Library(Path(_core.__file__).with_name("libcpu_ops.so"), "cpu")}

# The back end's name, by device type. use_backend replaces the mapping and never changes it.
_DEFAULTS = {"cpu": "cpu"}
_chosen: ContextVar[dict[str, str]] = ContextVar("genai_ops_backends", default=_DEFAULTS)


def backends() -> list[str]:
    """The names of the back ends that are usable here."""
    return [name for name, library in LIBRARIES.items() if not isinstance(library.loaded, str)]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Send this thread's calls on a back end's kind of device to that back end."""
    if name not in LIBRARIES:
        raise ValueError(f"use_backend: name is {name!r}, but this build has {list(LIBRARIES)}")
    library = LIBRARIES[name]
    if isinstance(library.loaded, str):
        raise RuntimeError(f"use_backend: {name!r} is unavailable: {library.loaded}")
    token = _chosen.set({**_chosen.get(), library.device_type: name})
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_for(tensor: Tensor) -> _core.Backend | str:
    """The back end for a tensor's device, or the reason why there is none."""
    name = _chosen.get().get("cpu" if tensor.is_cpu else tensor.device.type)
    if name is None:
        return "this build has no back end for that device; move the tensors to the CPU"
    backend = LIBRARIES[name].loaded
    if isinstance(backend, str):
        return f"the {name} back end is unavailable: {backend}"
    return backend
