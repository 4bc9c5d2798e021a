"""Compares the tiles that we pick on AMD with those that AITER measured as fastest."""

import argparse
import csv
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from subprocess import CalledProcessError
from typing import NamedTuple

from genai_ops import explain
from genai_ops.bench.shapes.entries import size
from genai_ops.bench.shapes.tables import find_header
from genai_ops.explaining import Explanation
from genai_ops.runtime.files import BadFileError, read_limited
from tools import amd_kernels, sources, toolchains
from tools.rows import ROOT
from tools.tables import ck_tiles, tiles_of

LARGEST_MIB = 16
LARGEST_DECODE, SMALLEST_PREFILL = 128, 1024
# Our op for each kind of AITER's CK kernels. Its others are assembly, or take other layouts.
_OPS = {
    "a8w8_rowwise": "f8f8bf16_rowwise",
    "a8w8_bpreshuffle": "f8f8bf16_rowwise_preshuffle",
    "a8w8_blockscale_1x128x128": "f8f8bf16_groupwise",
    "a8w8_batched_rowwise": "f8f8bf16_rowwise_batched",
    "bf16_batched": "bf16bf16bf16_grouped_dynamic",
}
_KERNEL = re.compile(rf"({'|'.join(_OPS)})_\d+x([1-9]\d*)x([1-9]\d*)x(\d+)_")
_SIZES = ("cu_num", "m", "n", "k")


class Problem(NamedTuple):
    op: str
    units: int
    shape: tuple[int, ...]
    batch: int

    @property
    def architecture(self) -> str:
        """The tables give only the count of compute units: 80 is an MI308X."""
        return "gfx950" if self.units == 256 else "gfx942"


class Case(NamedTuple):
    problem: Problem
    winner: tuple[int, ...]
    ours: Explanation

    @property
    def winners_blocks(self) -> int:
        (m, n, _), (tile_m, tile_n, _) = self.problem.shape, self.winner
        return -(-m // tile_m) * -(-n // tile_n) * self.problem.batch

    def area_ratio(self) -> float:
        assert self.ours.tile
        return self.ours.tile[0] * self.ours.tile[1] / (self.winner[0] * self.winner[1])

    def fill(self, blocks: int) -> float:
        """The share of the compute units' turns that have a block."""
        return blocks / (-(-blocks // self.problem.units) * self.problem.units)


def read_winners(path: Path) -> Iterator[tuple[Problem, tuple[int, ...]]]:
    lines = read_limited(path, LARGEST_MIB).decode("utf-8-sig", "replace").splitlines()
    first, delimiter = find_header(lines) or (0, ",")
    reader = csv.DictReader(lines[first:], restval="", delimiter=delimiter, skipinitialspace=True)
    try:
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
        if absent := {*_SIZES, "kernelname"} - set(reader.fieldnames):
            raise ValueError(f"no column is named {min(absent)}, as in AITER's tuned CSV files")
        for row in reader:
            if found := _KERNEL.search(row["kernelname"]):
                units, *shape, batch = (size(row.get(name, "1"), name) for name in (*_SIZES, "b"))
                problem = Problem(_OPS[found[1]], units, tuple(shape), batch)
                yield problem, tuple(map(int, found.groups()[1:]))
    except (ValueError, csv.Error) as error:
        raise BadFileError(f"{path}: line {first + reader.line_num}: {error}") from None


def cases_of(paths: Sequence[Path]) -> list[Case]:
    """A shape that is listed twice counts once, with its last winner."""
    winners = dict(pair for path in paths for pair in read_winners(path))
    return [
        Case(p, winner, explain(p.op, p.shape, p.architecture, units=p.units, groups=p.batch))
        for p, winner in winners.items()
    ]


def _is_tiled(case: Case) -> bool:
    return case.ours.kernel != "skinny"


def _is_prefill(case: Case) -> bool:
    return case.problem.shape[0] >= SMALLEST_PREFILL


# Each has its cases, and what is averaged over them.
MEASURES: dict[str, tuple[Callable[[Case], bool], Callable[[Case], float]]] = {
    "our tile within 2× in area of the winner's": (
        _is_tiled,
        lambda case: 0.5 <= case.area_ratio() <= 2,
    ),
    "the same tile exactly, block-scaled": (
        lambda case: _is_tiled(case) and case.problem.op == "f8f8bf16_groupwise",
        lambda case: case.ours.tile == case.winner,
    ),
    f"at least half of the winner's blocks, for M ≤ {LARGEST_DECODE}": (
        lambda case: case.problem.shape[0] <= LARGEST_DECODE,
        lambda case: 2 * case.ours.blocks >= case.winners_blocks,
    ),
    f"fill of the waves of blocks, for M ≥ {SMALLEST_PREFILL}": (
        _is_prefill,
        lambda case: case.fill(case.ours.blocks),
    ),
    "the same, for the winners": (_is_prefill, lambda case: case.fill(case.winners_blocks)),
}


def _spilling(build: Path, architecture: str) -> str:
    names = {"skinny", *(row.name for row in ck_tiles(architecture))}
    usages = [each for each in amd_kernels.linked_usage(build, architecture) if each.unit in names]
    count = sum(each.spills + each.scalar_spills + each.scratch > 0 for each in usages)
    return f"{count} of {len(usages)}"


def table_of(cases: list[Case], build: Path) -> str:
    devices = sorted({(case.problem.architecture, -case.problem.units) for case in cases})
    rows = [
        ["", *(f"{name}, {-units} CUs" for name, units in devices)],
        ["---"] * (len(devices) + 1),
    ]
    for title, (counts, value) in MEASURES.items():
        rows.append([title])
        for _, units in devices:
            values = [value(c) for c in cases if c.problem.units == -units and counts(c)]
            rows[-1].append(f"{fmean(values):.0%} of {len(values)}" if values else "")
    rows.append(["GEMM kernels that spill", *(_spilling(build, name) for name, _ in devices)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def pinned_tables() -> list[Path]:
    pin = sources.pins()["aiter"]
    folder = sources.TOOLCHAINS / f"{sources.unpacked(pin).name}-tables"
    toolchains.unpack(pin, folder, "")
    return [folder / name for name in pin["tables"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", type=Path, nargs="*", help="AITER's tuned CSV files (default: the pinned wheel's)"
    )
    paths, build = parser.parse_args().tables, ROOT / "build/package"
    if tiles_of(build) != "all":
        sys.exit("this build lacks some tiles; run `make setup TILES=all`")
    try:
        cases = cases_of(paths or pinned_tables())
    except (ValueError, RuntimeError, CalledProcessError) as error:
        sys.exit(str(error))
    if not cases:
        sys.exit("no row names a CK kernel of an op that we have")
    print(table_of(cases, build))


if __name__ == "__main__":
    main()
