"""Reads each NVIDIA kernel's machine code, and finds spills and missing Hopper instructions."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tools.rows import ROOT
from tools.sources import TOOLCHAINS
from tools.tables import cutlass_tiles

LIBRARY = "cutlass_ops/libcutlass_ops.so"
# So that a multiprocessor holds several blocks of the kernel for decoding, and all their loads.
MOST_DECODING_REGISTERS = 96
# An instance's warpgroups share out this many for each thread. With fewer, they would hang.
HOPPER_REGISTERS = 168

# In the order of Usage's fields.
_COUNTED = (
    r"[HIQ]GMMA\.", "WARPGROUP.DEPBAR", "UTMALDG", "UTMASTG", r"[HI]MMA\.", r"QMMA\.", "LDGSTS",
)  # fmt: skip


@dataclass(frozen=True)
class Usage:
    """Of a unit's kernels for one architecture: the most registers, and the sum of the rest."""

    unit: str
    architecture: str
    kernels: int
    registers: int
    stack: int
    """Bytes for each thread. Spills go there."""
    wgmma: int
    wgmma_waits: int
    tma_loads: int
    tma_stores: int
    mma: int
    fp8_mma: int
    async_copies: int


def cuobjdump(option: str, path: Path) -> dict[str, str]:
    """Its output for each architecture."""
    tools = TOOLCHAINS / "cuda-tools/nvidia/cu13/bin"
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    text = subprocess.check_output(["cuobjdump", option, path], env=environment, text=True)
    found: dict[str, str] = {}
    for name, body in re.findall(r"(?s)Fatbin elf code:.*?arch = (\w+)(.*?)(?=Fatbin |\Z)", text):
        found[name] = found.get(name, "") + body
    return found


def linked_usage(build: Path) -> list[Usage]:
    """Of the units whose kernels the library really holds; the folder may have older ones too."""
    linked = cuobjdump("-res-usage", build / LIBRARY)
    usages = []
    for module in sorted((build / "units/cuda").glob("*.ptx")):
        path = module.with_suffix(".o")
        # Reading the other units' instructions would take most of the time.
        multiplies = "mma." in module.read_text()
        code = cuobjdump("-sass", path) if multiplies else {}
        for architecture, text in cuobjdump("-res-usage", path).items():
            kernels = re.findall(r"(Function \S+:)\s+REG:(\d+) STACK:(\d+)", text)
            if not kernels or any(name not in linked.get(architecture, "") for name, *_ in kernels):
                continue
            registers, stack = (max(int(kernel[i]) for kernel in kernels) for i in (1, 2))
            counts = (len(re.findall(pattern, code.get(architecture, ""))) for pattern in _COUNTED)
            usages.append(Usage(path.stem, architecture, len(kernels), registers, stack, *counts))
    return usages


def problems(usages: list[Usage], root: Path = ROOT, tiles: str = "all") -> Iterator[str]:
    hopper = {usage.unit: usage for usage in usages if usage.architecture == "sm_90a"}
    for row in cutlass_tiles(root, tiles) if hopper else []:
        if not (usage := hopper.get(row.name)):
            yield f"{row.name} is not in the library"
            continue
        for field in ("wgmma", "tma_loads", "tma_stores"):
            if not getattr(usage, field):
                yield f"{row.name} has no {field}"
        if usage.registers != HOPPER_REGISTERS:
            yield f"{row.name} has {usage.registers} registers, and not {HOPPER_REGISTERS}"
        if usage.wgmma_waits >= usage.wgmma > 0:
            yield f"{row.name} waits after every WGMMA"
    for usage in usages:
        if usage.stack:
            yield f"{usage.unit} spills {usage.stack} bytes on {usage.architecture}"
        if usage.unit not in ("decode", "pipelined"):
            continue
        for field in ("mma", "async_copies", *["fp8_mma"] * (usage.architecture == "sm_89")):
            if not getattr(usage, field):
                yield f"{usage.unit} has no {field} on {usage.architecture}"
        if usage.unit == "decode" and usage.registers > MOST_DECODING_REGISTERS:
            yield f"decode takes {usage.registers} registers on {usage.architecture}"
