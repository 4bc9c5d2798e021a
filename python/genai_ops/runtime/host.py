"""What Linux says of this machine."""

import ctypes
import platform
import re
from pathlib import Path

import torch
from torch import Tensor

from genai_ops.runtime import core


def proc_field(path: str, name: str) -> str | None:
    try:
        match = re.search(rf"^{name}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def cpu_name() -> str:
    return proc_field("/proc/cpuinfo", "model name") or platform.machine()


def release_freed_memory() -> None:
    """Glibc keeps freed blocks that lie between live ones, such as float weights between codes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def on_huge_pages(empty: Tensor) -> Tensor:
    """For a new buffer that is yet to be written, and will be read often."""
    if type(empty) is Tensor and empty.is_cpu and not torch.compiler.is_compiling():
        core.advise_huge_pages(empty.flatten().view(torch.uint8))
    return empty
