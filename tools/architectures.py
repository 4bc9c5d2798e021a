"""Reads the table of GPU architectures. As a script, it prints the table as JSON, for CMake."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tools.rows import (
    ROOT,
    TableError,
    read_rows,
    read_toml,
    require,
    require_choice,
    require_counts,
)

# In the order of Machine's fields, in gpu_ops/queue.h, with their defaults.
COSTS = {"resident": 1} | dict.fromkeys(
    [
        "byte_clocks",
        "cache_clocks",
        "memory_clocks",
        "scale_clocks",
        "result_clocks",
        "step_clocks",
        "stall",
        "launch_clocks",
    ],
    0,
)


@dataclass(frozen=True)
class Architecture:
    name: str
    library: str
    units: int
    wave: int
    shared_kib: int
    fp8: str
    products: int
    shapes: str
    flags: list[str] = field(default_factory=list)
    codegen: list[str] = field(default_factory=list)
    rocm: list[str] = field(default_factory=lambda: ["0.0", ""])
    cost: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("library", self.library, ("ck", "cutlass"))
        require_choice("wave", self.wave, (32, 64))
        require_choice("fp8", self.fp8, ("e4m3fn", "e4m3fnuz"))
        require_counts(self, 1, "units", "shared_kib", "products")
        require(isinstance(self.cost, dict), f"cost is {self.cost!r}, but must be a table")
        for key, value in self.cost.items():
            require_choice("a key of cost", key, tuple(COSTS))
            kinds = (int,) if key == "resident" else (int, float)
            is_valid = type(value) in kinds and COSTS[key] <= value < 1e9
            require(is_valid, f"{key} is {value!r}, but must be a number of {COSTS[key]} or more")


def architectures(library: str = "", root: Path = ROOT) -> dict[str, Architecture]:
    path = root / "gpu_ops/architectures.toml"
    tables = read_toml(path).items()
    rows = (read_rows(path, name, [row], Architecture, name)[0] for name, row in tables)
    return {row.name: row for row in rows if library in ("", row.library)}


if __name__ == "__main__":
    try:
        print(json.dumps({name: asdict(row) for name, row in architectures().items()}))
    except TableError as error:
        sys.exit(str(error))
