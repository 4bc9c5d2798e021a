"""What an instance's machine code says of its speed, without running it."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools import amd_kernels, nvidia_kernels
from tools.architectures import architectures
from tools.bump.library import Tile
from tools.tables import CkTile

Figures = dict[str, int]
# The first that matches an instruction's name is its kind.
_KINDS = {
    "matrix": r"v_s?mfma|[HIQ]G?MMA",
    "memory": r"(buffer|global|flat)_|UTMA|LDG|STG",
    "scratch": r"scratch_|LDL|STL",
    "LDS": r"ds_|LDS|STS",
    "waits": r"s_(waitcnt|barrier|nop)|BAR|SYNCS|WARPGROUP|DEPBAR",
    "scalar": r"s_|U[A-Z]",
    "vector": "",
}


class Instruction(NamedTuple):
    address: int
    name: str
    target: int | None
    """Of a branch."""


def _amd_kernels(path: Path) -> Iterator[list[Instruction]]:
    for body in re.split(r"(?m)^[0-9a-f]+ <\S+>:$", amd_kernels.llvm("objdump", "-d", path)):
        lines = re.findall(r"(?m)^\s+(\w+)[^/\n]*// ([0-9A-F]+):(?:.*\+0x([0-9a-f]+)>)?", body)
        start = int(lines[0][1], 16) if lines else 0
        yield [
            Instruction(int(address, 16) - start, name, int(target, 16) if target else None)
            for name, address, target in lines
        ]


def _nvidia_kernels(path: Path) -> Iterator[list[Instruction]]:
    for body in nvidia_kernels.cuobjdump("-sass", path)["sm_90a"].split("Function :"):
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", body)
        yield [
            Instruction(int(at, 16), name, int(rest.split()[-1], 16) if name == "BRA" else None)
            for at, name, rest in lines
        ]


def _kind(name: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.match(pattern, name))


def main_loop(kernels: Iterator[list[Instruction]]) -> Figures:
    """Of the innermost loops that multiply, the instruction mix of the one that does so most."""
    best: Counter[str] = Counter()
    for code in kernels:
        kinds = [(each.address, _kind(each.name)) for each in code]
        mixes = {
            (start, end): Counter(kind for address, kind in kinds if start <= address <= end)
            for end, _, start in code
            if start is not None and start <= end
        }
        # NVIDIA's assembler puts a wait's retries after an EXIT. The way back from one is no loop.
        exits = [each.address for each in code if each.name == "EXIT"]
        loops = [
            (start, end)
            for (start, end), mix in mixes.items()
            if mix["matrix"] and not any(start <= address <= end for address in exits)
        ]
        for start, end in loops:
            is_innermost = sum(start <= first and last <= end for first, last in loops) == 1
            if is_innermost and mixes[start, end]["matrix"] > best["matrix"]:
                best = mixes[start, end]
    return {f"loop: {kind}": best[kind] for kind in _KINDS}


def waves_per_simd(usage: amd_kernels.Usage, waves: int, lds_bytes: int) -> int:
    """A compute unit has four SIMDs, each with room for 8 waves and 512 registers, in eights."""
    by_registers = min(8, 512 // (-(-max(usage.vector_registers, 1) // 8) * 8))
    blocks = min(4 * by_registers // waves, lds_bytes // max(usage.lds, 1))
    return -(-blocks * waves // 4)


def figures_of(path: Path, architecture: str, row: Tile) -> Figures:
    """Of an instance's kernels, the most that any takes."""
    if isinstance(row, CkTile):
        usage = amd_kernels.read_usage(path)
        lds_bytes = architectures()[architecture].shared_kib << 10
        waves = waves_per_simd(usage, row.waves[0] * row.waves[1], lds_bytes)
        return {
            "vector registers": usage.vector_registers,
            "scalar registers": usage.scalar_registers,
            "spills": usage.spills,
            "scalar spills": usage.scalar_spills,
            "scratch bytes": usage.scratch,
            "LDS bytes": usage.lds,
            "waves per SIMD": waves,
        } | main_loop(_amd_kernels(path))
    # Its shared memory is dynamic and fills a multiprocessor, so there is no occupancy to compare.
    text = nvidia_kernels.cuobjdump("-res-usage", path)[architecture]
    registers = max(map(int, re.findall(r"REG:(\d+)", text)))
    stack = max(map(int, re.findall(r"STACK:(\d+)", text)))
    return {"registers": registers, "stack bytes": stack} | main_loop(_nvidia_kernels(path))
