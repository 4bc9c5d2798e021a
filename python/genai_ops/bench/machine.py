"""What the benchmarks need to know about this machine."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from genai_ops._backends import backend_for


def _field(path: str, name: str) -> str | None:
    try:
        match = re.search(rf"^{name}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.machine()


def instruction_set() -> str:
    """The one that CPU calls use. Raises RuntimeError if the back end is unavailable."""
    backend = backend_for(torch.empty(0, device="cpu"))
    if isinstance(backend, str):
        raise RuntimeError(backend)
    return backend.variant


def description() -> str:
    return f"{cpu_name()}, {instruction_set()}, torch {torch.__version__}"


def available_memory() -> int:
    if available := _field("/proc/meminfo", "MemAvailable"):
        return int(available.split()[0]) * 1024
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory() -> int:
    """The most that this process has had resident since `reset_peak_memory`. Linux only."""
    return int((_field("/proc/self/status", "VmHWM") or "0").split()[0]) * 1024


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


@cache
def cold_bytes() -> int:
    """Data that is cycled through memory this large has left every cache before its next use."""
    sizes = {}
    for index in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index[23]"):
        try:
            sharers, size = ((index / name).read_text() for name in ("shared_cpu_list", "size"))
            sizes[index.name, sharers] = int(size.strip().removesuffix("K")) * 1024
        except (OSError, ValueError):
            continue
    return 3 * sum(sizes.values()) or 512 << 20


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
