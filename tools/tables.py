"""Reads and checks the tables of tiles and launch shapes."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
LARGEST_FILE = 1 << 20
Row = TypeVar("Row", "CkTile", "LaunchShape")

# The header in ck_ops/families/ that has each family's launcher, under the family's name.
CK_FAMILIES = {
    "rowwise": "dense",
    "preshuffled": "dense",
    "weight_only": "dense",
    "bf16": "dense",
    "int8": "dense",
    "rowwise_grouped": "grouped",
    "bf16_grouped": "grouped",
    "f32_grouped": "grouped",
    "blockwise": "blockwise",
}
CK_PIPELINES = ("interwave-v1", "intrawave-v1", "intrawave-v3")


class TableError(Exception):
    """Says which file and row is wrong, and why."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise TableError(f"{path}: the file is over {LARGEST_FILE} bytes")
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise TableError(f"{path}: {error}") from None


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _require_counts(row: object, least: int, *keys: str) -> None:
    for key in keys:
        value = getattr(row, key)
        _require(
            type(value) is int and least <= value < 2**63,
            f"{key} is {value!r}, but must be an integer of {least} or more",
        )


def _require_sizes(key: str, value: object, count: int) -> None:
    _require(
        isinstance(value, list)
        and len(value) == count
        and all(type(size) is int and 0 < size <= 4096 for size in value),
        f"{key} is {value!r}, but must be {count} integers from 1 to 4096",
    )


def _require_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    _require(
        any(type(value) is type(choice) and value == choice for choice in choices),
        f"{key} is {value!r}, but must be one of {choices}",
    )


@dataclass(frozen=True)
class CkTile:
    family: str
    tile: list[int]
    waves: list[int]
    pipeline: str
    mfma: int = 16
    store: int = 1
    any_k: bool = True
    max_m: int = 2**63 - 1
    min_tiles: int = 0
    spills: int = 0
    scalar_spills: int = 0

    def __post_init__(self) -> None:
        _require_choice("the family", self.family, tuple(CK_FAMILIES))
        _require_sizes("tile", self.tile, 3)
        _require_sizes("waves", self.waves, 2)
        _require_choice("pipeline", self.pipeline, CK_PIPELINES)
        _require_choice("mfma", self.mfma, (16,) if self.family == "preshuffled" else (16, 32))
        _require_choice("store", self.store, (1, 2, 4, 8))
        _require_choice(
            "any_k", self.any_k, (False,) if self.family == "preshuffled" else (True, False)
        )
        _require_counts(self, 0, "max_m", "min_tiles", "spills", "scalar_spills")
        _require(self.waves[0] * self.waves[1] <= 4, "CK's blocks have at most 4 waves")
        for side, waves in zip(self.tile, self.waves, strict=False):
            _require(side <= 256, f"a side of {side} is over 256")
            _require(
                side % (waves * self.mfma) == 0,
                f"{waves} waves with mfma = {self.mfma} cannot share a side of {side}",
            )

    @property
    def name(self) -> str:
        tile, waves = ("x".join(map(str, sizes)) for sizes in (self.tile, self.waves))
        pipeline = self.pipeline.replace("-", "_")
        name = f"{self.family}_{tile}_{waves}_mfma{self.mfma}_store{self.store}_{pipeline}"
        return name if self.any_k else f"{name}_whole_k"

    @property
    def takes_any_problem(self) -> bool:
        return (
            self.store == 1 and self.any_k and self.pipeline.endswith("v1") and self.min_tiles == 0
        )


@dataclass(frozen=True)
class LaunchShape:
    wave: int
    elements: int
    stages: int
    waves: int
    vector: int
    waves_per_eu: int
    kinds: list[str]
    spills: int = 0
    scalar_spills: int = 0

    def __post_init__(self) -> None:
        _require_counts(self, 1, "elements", "stages", "waves_per_eu")
        _require_counts(self, 0, "spills", "scalar_spills")
        _require_choice("waves", self.waves, (1, 2, 4, 8, 16))
        _require_choice("vector", self.vector, (1, 4, 8))
        _require(isinstance(self.kinds, list), f"kinds is {self.kinds!r}, but must be a list")
        for kind in self.kinds:
            _require_choice("a kind", kind, ("tiles", "pointwise"))
        at_once = self.waves * self.wave * self.vector
        _require(
            self.elements % at_once == 0,
            f"elements is {self.elements}, but the block loads {at_once} at once",
        )

    @property
    def name(self) -> str:
        return (
            f"shape_{self.elements}x{self.stages}_waves{self.waves}_vector{self.vector}"
            f"_eu{self.waves_per_eu}"
        )

    @property
    def loads(self) -> int:
        """That each thread has in flight."""
        return self.stages * self.elements // (self.waves * self.wave * self.vector)


def _rows(path: Path, table: str, rows: object, kind: type[Row], first: Any) -> list[Row]:
    """`first` is the value of the one field that is no key of a row."""
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise TableError(f"{path}: each row of {table} must start with [[{table}]]")
    keys = {field.name: field.default is MISSING for field in fields(kind)[1:]}
    result: list[Row] = []
    for number, row in enumerate(rows, 1):
        try:
            for key in row:
                _require_choice("a key", key, tuple(keys))
            for key, is_needed in keys.items():
                _require(key in row or not is_needed, f"{key} is missing")
            made = kind(first, **row)
            _require(made.name not in [other.name for other in result], "it repeats an earlier row")
        except ValueError as error:
            raise TableError(f"{path}: row {number} of [[{table}]]: {error}") from None
        result.append(made)
    return result


def _require_a_row(path: Path, rows: Iterable[Row], fits: Callable[[Row], bool], what: str) -> None:
    if not any(map(fits, rows)):
        raise TableError(f"{path}: {what}")


def ck_tiles(architecture: str, root: Path = ROOT) -> list[CkTile]:
    path = root / f"ck_ops/tiles/{architecture}.toml"
    tables = read_toml(path)
    tiles = {name: _rows(path, name, rows, CkTile, name) for name, rows in tables.items()}
    # A preshuffled weight that no tile takes goes to the rowwise family.
    for family in sorted(CK_FAMILIES.keys() - {"preshuffled"}):
        _require_a_row(
            path,
            tiles.get(family, []),
            lambda row: row.takes_any_problem,
            f"[[{family}]] needs a row that takes any problem: "
            "a v1 pipeline, store = 1, any_k and no min_tiles",
        )
    return [row for rows in tiles.values() for row in rows]


def launch_shapes(architecture: str, root: Path = ROOT) -> list[LaunchShape]:
    path = root / "gpu_ops/quantize/shapes.toml"
    rows = read_toml(path).get(architecture, [])
    shapes = _rows(path, architecture, rows, LaunchShape, 32 if architecture == "wave32" else 64)
    _require_a_row(
        path,
        shapes,
        lambda row: row.vector == 1 and len(set(row.kinds)) == 2,
        f"[[{architecture}]] needs a row with vector = 1 for both kinds",
    )
    return shapes
