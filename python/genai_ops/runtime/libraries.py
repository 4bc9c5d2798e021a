"""The back ends' shared libraries, which load on first use or say why they cannot."""

import ctypes
import json
import os
import re
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from genai_ops.runtime import core, tuning_cache
from genai_ops.runtime.host import cpu_name

FOLDER = Path(core.__file__).parent
# `genai-ops bump` tries another build's libraries this way.
GPU_FOLDER = Path(os.environ.get("GENAI_OPS_GPU_LIBRARIES") or FOLDER)
_OLDEST_HIP_RUNTIME = (6, 3)  # An older one cannot load version 6 code objects.


@cache
def build_record() -> dict[str, dict[str, Any]]:
    """For each GPU back end, what the build made it from, or under "missing" why it did not."""
    return json.loads((GPU_FOLDER / "build.json").read_text())


AMD_ARCHITECTURES = tuple(
    json.loads((FOLDER / "build.json").read_text())["ck"]["known_architectures"].split(";")
)
"""All that gpu_ops/architectures.toml has, built or not."""


def why_not_built(what: str, back_end: str = "ck", architecture: str = "") -> str:
    record = build_record()[back_end]
    excluded = record.get("excluded", {}).get(f"{architecture}/*")
    reason = (
        record.get("missing")
        or record.get("refused", {}).get(architecture)
        or (f"the pin excludes it ({excluded})" if excluded else "the build left it out")
    )
    page = "amd" if back_end == "ck" else "nvidia"
    return f"{what} is not installed, since {reason}; see docs/{page}.md to build it"


def _wrong_torch(platform: str, back_end: str) -> str:
    is_built = "missing" not in build_record()[back_end]
    also = "" if is_built else f", and {why_not_built('it', back_end)}"
    return f"torch {torch.__version__} is not built for {platform}{also}"


def _open(path: Path, limit: str = "") -> core.Backend | str:
    try:
        return core.open_backend(str(path), limit)
    except OSError as error:
        return f"its library does not load ({error}); reinstall genai-ops to rebuild it"
    except ValueError as error:
        return f"with GENAI_OPS_ISA={limit}, {error}" if limit else str(error)


@dataclass
class Library:
    """A CPU back end that may or may not be usable here."""

    path: Path
    device_type: str
    limit: str | None = None
    """The best instruction set that it may use. None leaves that to GENAI_OPS_ISA."""

    @cached_property
    def loaded(self) -> core.Backend | str:
        """The back end, or the reason why it is unavailable."""
        limit = self.limit or os.environ.get("GENAI_OPS_ISA", "").strip().lower()
        backend = _open(self.path, limit)
        if not isinstance(backend, str) and not backend.threaded:
            warnings.warn(
                "genai_ops was built without OpenMP, so its CPU kernels use one thread",
                stacklevel=1,
            )
        return self._with_tuning(backend, 0)

    def on(self, device: torch.device) -> core.Backend | str:
        """As `loaded`, for one device."""
        return self.loaded

    def tuning_scope(self, backend: core.Backend, index: int) -> tuning_cache.Scope:
        pin = f"genai-ops {version('genai-ops')}"
        return tuning_cache.Scope(f"{cpu_name()}, {backend.variant}", pin)

    def _with_tuning(self, backend: core.Backend | str, index: int) -> core.Backend | str:
        if not isinstance(backend, str):
            tuning_cache.load_into(backend, self.tuning_scope(backend, index))
        return backend


@dataclass
class GpuLibrary(Library):
    """Its kernels run on a stream, and flag the counts that they have to clamp."""

    hides_counts: bool = True
    """False lets the core check counts first, which takes them being on the host."""

    def place(self, device: torch.device) -> tuple[int, int]:
        """The device's number, and torch's current stream there."""
        # The public function makes a Stream object, which takes about as long as a launch.
        return device.index, torch._C._cuda_getCurrentRawStream(device.index)

    def can_wait(self, device: torch.device) -> bool:
        """Whether no graph is being captured on that stream."""
        if device.index == torch.cuda.current_device():
            return not torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(device):
            return not torch.cuda.is_current_stream_capturing()


@dataclass
class SimulatedLibrary(GpuLibrary):
    """A GPU back end whose kernels run on the CPU."""

    hides_counts: bool = False
    device: int = 0
    """Among those that the simulator has. docs/simulator.md lists them."""

    @cached_property
    def loaded(self) -> core.Backend | str:
        if self.path.exists():
            return _open(self.path)
        back_end = "cutlass" if "cutlass" in self.path.name else "ck"
        return why_not_built("its library", back_end, self.path.stem.rpartition("_")[2])

    def tuning_scope(self, backend: core.Backend, index: int) -> tuning_cache.Scope:
        raise RuntimeError("a simulator's times say nothing of a GPU's, so it has no tuning cache")

    def place(self, device: torch.device) -> tuple[int, int]:
        return self.device, 0

    def can_wait(self, device: torch.device) -> bool:
        return True


@dataclass
class DeviceLibrary(GpuLibrary, ABC):
    """A back end for real GPUs, which may serve some of a machine's and not others."""

    _by_device: dict[int, core.Backend | str] = field(default_factory=dict, repr=False)

    @cached_property
    def loaded(self) -> core.Backend | str:
        """That of the first device that has one."""
        found = [self._load(index) for index in range(max(torch.cuda.device_count(), 1))]
        return next((backend for backend in found if not isinstance(backend, str)), found[0])

    def on(self, device: torch.device) -> core.Backend | str:
        return self._load(torch.cuda.current_device() if device.index is None else device.index)

    def _load(self, index: int) -> core.Backend | str:
        if index not in self._by_device:
            self._by_device[index] = self._with_tuning(self._open_for(index), index)
        return self._by_device[index]

    def tuning_scope(self, backend: core.Backend, index: int) -> tuning_cache.Scope:
        name = "ck" if torch.version.hip else "cutlass"
        pin = f"{name} {build_record()[name]['headers_sha256']}"
        gpu = torch.cuda.get_device_properties(index).name
        return tuning_cache.Scope(f"{gpu}, {backend.variant}", pin)

    @abstractmethod
    def _open_for(self, index: int) -> core.Backend | str: ...


class NvidiaLibrary(DeviceLibrary):
    def _open_for(self, index: int) -> core.Backend | str:
        if not torch.version.cuda:
            return _wrong_torch("CUDA", "cutlass")
        if not self.path.exists():
            return why_not_built("its library", "cutlass")
        record, backend = build_record()["cutlass"], _open(self.path)
        if isinstance(backend, str):
            return f"{backend}. It needs a GPU, and a driver as new as {record['compiler']}"
        if index >= torch.cuda.device_count():
            return "torch finds no NVIDIA GPU"
        major, minor = torch.cuda.get_device_capability(index)
        codes = record["architectures"].split(";")
        if not any(runs_on(code, major, minor) for code in codes):
            return (
                f"the GPU is an sm_{major}{minor}, and it has kernels only for {', '.join(codes)}"
            )
        return backend


def runs_on(code: str, major: int, minor: int) -> bool:
    kind, number = code.removesuffix("a").split("_")
    oldest = divmod(int(number), 10)
    if code.endswith("a"):
        return oldest == (major, minor)
    return oldest <= (major, minor) and (kind == "compute" or oldest[0] == major)


class AmdLibrary(DeviceLibrary):
    """One library for each architecture. `path` has {} in place of its name."""

    def _open_for(self, index: int) -> core.Backend | str:
        if not torch.version.hip:
            return _wrong_torch("ROCm", "ck")
        if tuple(map(int, re.findall(r"\d+", torch.version.hip)[:2])) < _OLDEST_HIP_RUNTIME:
            return f"torch is built for ROCm {torch.version.hip}, and its kernels need 6.3 or later"
        if index >= torch.cuda.device_count():
            return "torch finds no AMD GPU; check the amdgpu driver, and access to /dev/kfd"
        architecture = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
        path = self.path.with_name(self.path.name.format(architecture))
        if architecture not in AMD_ARCHITECTURES:
            return f"the GPU is a {architecture}, and it has kernels only for {AMD_ARCHITECTURES}"
        if not path.exists():
            return why_not_built(f"its library for {architecture}", "ck", architecture)
        share_the_hip_runtime()
        return _open(path)


def share_the_hip_runtime() -> None:
    """Our library names no HIP runtime, and must find the one that owns torch's streams."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    if runtime := re.search(r"/.*/libamdhip64[^/\s]*$", maps, re.M):
        ctypes.CDLL(runtime[0], os.RTLD_GLOBAL)
