"""Which back end a call goes to, and the settings that it runs under."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from genai_ops.runtime import core
from genai_ops.runtime.dtypes import FP8_DTYPES
from genai_ops.runtime.libraries import (
    AMD_ARCHITECTURES,
    FOLDER,
    GPU_FOLDER,
    AmdLibrary,
    GpuLibrary,
    Library,
    NvidiaLibrary,
    SimulatedLibrary,
)

LIBRARIES: dict[str, Library] = {
    "cpu": Library(FOLDER / "libcpu_ops.so", "cpu"),
    "ck": AmdLibrary(GPU_FOLDER / "libck_ops_{}.so", "cuda"),
    "cutlass": NvidiaLibrary(GPU_FOLDER / "libcutlass_ops.so", "cuda"),
} | {
    f"ck-sim-{name}": SimulatedLibrary(GPU_FOLDER / f"libck_sim_{name}.so", "cpu")
    for name in AMD_ARCHITECTURES
}
LIBRARIES["cutlass-sim-sm90"] = SimulatedLibrary(GPU_FOLDER / "libcutlass_sim_sm90.so", "cpu")


class Settings(NamedTuple):
    chosen: dict[str, str]
    """The back end's name, by device type. It is replaced, and never changed."""
    debug: bool
    fp8: torch.dtype | None = None
    kernel: str = ""


class Route(NamedTuple):
    """All that a call needs besides its problem. The binding reads the fields in this order."""

    backend: core.Backend
    fp8: torch.dtype | None
    device: int = 0
    stream: int = 0
    hides_counts: bool = False
    can_wait: bool = True
    debug: bool = False
    kernel: str = ""


_DEFAULTS = Settings(
    chosen={"cpu": "cpu", "cuda": "ck" if torch.version.hip else "cutlass"},
    debug=os.environ.get("GENAI_OPS_DEBUG", "").strip().lower() not in ("", "0", "false", "off"),
)
_settings = ContextVar("genai_ops_settings", default=_DEFAULTS)


@contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    token = _settings.set(_settings.get()._replace(**changes))
    try:
        yield
    finally:
        _settings.reset(token)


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
    with _changed(chosen={**_settings.get().chosen, library.device_type: name}):
        yield


def use_fp8(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Make this thread's quantize ops give `dtype`, in place of their device's own FP8."""
    if dtype not in FP8_DTYPES:
        raise TypeError(f"use_fp8: dtype is {dtype}, but must be one of {FP8_DTYPES}")
    return _changed(fp8=dtype)


def debug_mode(enabled: bool = True) -> AbstractContextManager[None]:
    """Make this thread's GPU calls wait for their kernels, and raise on bad counts."""
    return _changed(debug=bool(enabled))


def use_kernel(name: str) -> AbstractContextManager[None]:
    """Prefer one of a back end's `choices`, wherever it can run the problem."""
    return _changed(kernel=name)


def library_for(device: torch.device) -> Library | None:
    name = _settings.get().chosen.get(device.type)
    return LIBRARIES[name] if name else None


def usable_backend(device: torch.device) -> core.Backend | None:
    library = library_for(device)
    backend = None if library is None or isinstance(library.loaded, str) else library.on(device)
    return None if isinstance(backend, str) else backend


def is_on_the_cpu_backend(tensor: Tensor) -> bool:
    """A simulator takes CPU tensors too. A compiled graph cannot ask, and assumes there is none."""
    return tensor.is_cpu and (is_dynamo_compiling() or _settings.get().chosen["cpu"] == "cpu")


def own_fp8(device: torch.device) -> torch.dtype:
    """The FP8 that the device's back end multiplies fastest."""
    return backend.fp8 if (backend := usable_backend(device)) else torch.float8_e4m3fn


def default_fp8(device: torch.device | str = "cpu") -> torch.dtype:
    """The dtype that the quantize ops give on a device: e4m3fnuz on gfx942, e4m3fn elsewhere."""
    return _settings.get().fp8 or own_fp8(torch.device(device))


def counts_were_clamped(device: torch.device | str) -> bool:
    """Whether a kernel has clamped a bad size or count since this was last asked. It waits."""
    probe = torch.empty(0, device=device)
    route = backend_for(probe)
    return isinstance(route, Route) and core.take_clamp_flag(route)


def backend_for(tensor: Tensor) -> core.Backend | Route | str:
    """Where a tensor's calls go, or the reason why there is nowhere."""
    settings = _settings.get()
    name = settings.chosen.get("cpu" if tensor.is_cpu else tensor.device.type)
    if name is None:
        return "this build has no back end for that device; move the tensors to the CPU"
    library = LIBRARIES[name]
    backend = library.loaded if type(library) is Library else library.on(tensor.device)
    if isinstance(backend, str):
        return f"the {name} back end is unavailable: {backend}"
    if not isinstance(library, GpuLibrary):
        has_settings = settings.fp8 or settings.kernel
        return Route(backend, settings.fp8, kernel=settings.kernel) if has_settings else backend
    device = tensor.device
    return Route(
        backend,
        settings.fp8,
        *library.place(device),
        library.hides_counts,
        library.can_wait(device),
        settings.debug,
        settings.kernel,
    )
