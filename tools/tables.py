"""The tables of tiles and launch shapes. As a script, it prints `left_out` as JSON, for CMake."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeVar

from tools.architectures import architectures
from tools.rows import (
    ROOT,
    TableError,
    read_rows,
    read_toml,
    require,
    require_choice,
    require_counts,
    require_sizes,
)
from tools.sources import pins

LEFT_TO_TEST_ALL = "GENAI_OPS_TILES was ci"


class CkFamily(NamedTuple):
    header: str
    """In ck_ops/families/."""
    device_op: str
    ops: str
    """Ours that it runs."""
    fallback: str = ""
    """The family that ck_ops/select.cpp gives its problems to, if a pin excludes it."""


_DENSE = "dense", "DeviceGemmMultiD_Xdl_CShuffle_V3"
CK_FAMILIES = {
    "rowwise": CkFamily(*_DENSE, "f8f8bf16_rowwise, f8f8bf16_tensorwise and their forms", "bf16"),
    "preshuffled": CkFamily(
        "preshuffled",
        "DeviceGemmMultiD_Xdl_CShuffle_V3_BPreshuffle",
        "f8f8bf16_rowwise_preshuffle and f8f8f16_rowwise_preshuffle",
        "rowwise",
    ),
    "blockwise": CkFamily(
        "blockwise",
        "DeviceGemmMultiD_ABScale_Xdl_CShuffle_V3",
        "f8f8bf16_blockwise, f8f8bf16_groupwise and f8f8bf16_groupwise_grouped",
        "f32",
    ),
    "weight_only": CkFamily(*_DENSE, "bf16f8bf16_rowwise", "bf16"),
    "bf16": CkFamily(*_DENSE, "bf16bf16bf16 and its grouped forms"),
    "int8": CkFamily(*_DENSE, "i8i8bf16 and i8i8bf16_dynamic"),
    "f32": CkFamily(*_DENSE, "fp16 operands, and block scales of other sizes"),
    "int4": CkFamily("int4", _DENSE[1], "bf16i4bf16_rowwise, its forms and int4 layers", "bf16"),
    "mxfp4": CkFamily("mxfp4", "DeviceGemmMX_Xdl_CShuffleV3", "f4f4bf16", "bf16"),
}
# No pin may exclude these families' rows that take any problem.
CK_LAST_RESORTS = tuple(name for name, family in CK_FAMILIES.items() if not family.fallback)
CK_PIPELINES = ("interwave-v1", "intrawave-v1", "interwave-v2", "intrawave-v2", "intrawave-v3")
CUTLASS_FAMILIES = ("rowwise", "blockwise", "weight_only", "bf16", "int8", "int4", "fp4")


@dataclass(frozen=True)
class CkTile:
    family: str
    tile: list[int]
    waves: list[int]
    pipeline: str
    mfma: int = 16
    any_k: bool = True
    exhaustive: bool = False
    spills: int = 0
    scalar_spills: int = 0

    def __post_init__(self) -> None:
        require_choice("the family", self.family, tuple(CK_FAMILIES))
        require_sizes("tile", self.tile, 3)
        require_sizes("waves", self.waves, 2)
        require_choice("pipeline", self.pipeline, CK_PIPELINES)
        is_preshuffled = self.family == "preshuffled"
        require_choice("mfma", self.mfma, (16,) if is_preshuffled else (16, 32))
        require_choice("any_k", self.any_k, (False,) if is_preshuffled else (True, False))
        if self.family == "blockwise":
            require_choice("pipeline", self.pipeline, ("intrawave-v1", "intrawave-v3"))
        elif self.family == "mxfp4":
            wanted = [256, 16, "intrawave-v3", False]
            require(
                [self.tile[2], self.mfma, self.pipeline, self.any_k] == wanted,
                f"an mxfp4 row's K, mfma, pipeline and any_k are {wanted}",
            )
        elif is_preshuffled:
            require(self.pipeline.startswith("intrawave"), "a preshuffled pipeline is intrawave")
        require_choice("exhaustive", self.exhaustive, (True, False))
        require_counts(self, 0, "spills", "scalar_spills")
        require(self.waves[0] * self.waves[1] <= 4, "CK's blocks have at most 4 waves")
        for side, waves in zip(self.tile, self.waves, strict=False):
            require(side <= 256, f"a side of {side} is over 256")
            require(
                side % (waves * self.mfma) == 0,
                f"{waves} waves with mfma = {self.mfma} cannot share a side of {side}",
            )

    @property
    def name(self) -> str:
        tile, waves = ("x".join(map(str, sizes)) for sizes in (self.tile, self.waves))
        pipeline = self.pipeline.replace("-", "_")
        name = f"{self.family}_{tile}_{waves}_mfma{self.mfma}_{pipeline}"
        return name if self.any_k else f"{name}_whole_k"

    @property
    def takes_any_problem(self) -> bool:
        return self.any_k and (self.family != "blockwise" or self.pipeline.endswith("v1"))


@dataclass(frozen=True)
class CutlassTile:
    family: str
    tile: list[int]
    schedule: str
    cluster: list[int] = field(default_factory=lambda: [1, 1])
    swap: bool = False
    fast_accum: bool = False
    for_groups: bool = False
    exhaustive: bool = False

    def __post_init__(self) -> None:
        require_choice("the family", self.family, CUTLASS_FAMILIES)
        require_sizes("tile", self.tile, 3)
        require_sizes("cluster", self.cluster, 2)
        require_choice("schedule", self.schedule, ("pingpong", "cooperative"))
        must_swap = self.family in ("weight_only", "int4", "fp4")
        require_choice("swap", self.swap, (True,) if must_swap else (True, False))
        can_be_fast = self.family == "rowwise"
        require_choice("fast_accum", self.fast_accum, (True, False) if can_be_fast else (False,))
        require_choice("for_groups", self.for_groups, (True, False))
        require_choice("exhaustive", self.exhaustive, (True, False))
        require(self.cluster[0] * self.cluster[1] <= 2, "a cluster has 1 or 2 blocks")
        m, n, k = self.tile
        (a_name, a), (b_name, b) = (("N", n), ("M", m)) if self.swap else (("M", m), ("N", n))
        rows = 128 if self.schedule == "cooperative" else 64
        require(a % rows == 0, f"{a_name} is {a}, but must be a multiple of {rows}")
        require(b % 16 == 0, f"{b_name} is {b}, but must be a multiple of 16")
        require(max(m, n) <= 256, f"a side of {max(m, n)} is over 256")
        if self.family == "blockwise":
            require_choice("schedule", self.schedule, ("cooperative",))
            require(n % 128 == 0, f"N is {n}, but must be whole blocks of 128")
        if self.family in ("int4", "fp4"):
            given = [n, k, self.schedule, self.cluster]
            wanted = [128, 64, "cooperative", [1, 1]]
            require(given == wanted, f"a 4-bit row's N, K, schedule and cluster are {wanted}")
        if self.family in ("blockwise", "rowwise") and not self.fast_accum:
            require(k == 128, f"K is {k}, but FP8 sums leave the tensor cores every 128")

    @property
    def name(self) -> str:
        tile, cluster = ("x".join(map(str, sizes)) for sizes in (self.tile, self.cluster))
        name = f"{self.family}_{tile}_{cluster}_{self.schedule}"
        return name + "_swapped" * self.swap + "_fast" * self.fast_accum

    @property
    def takes_any_problem(self) -> bool:
        return not (self.fast_accum or self.for_groups) and self.cluster == [1, 1]


Tile = TypeVar("Tile", CkTile, CutlassTile)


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
        require_counts(self, 1, "elements", "stages", "waves_per_eu")
        require_counts(self, 0, "spills", "scalar_spills")
        require_choice("waves", self.waves, (1, 2, 4, 8, 16))
        require_choice("vector", self.vector, (1, 4, 8))
        require(isinstance(self.kinds, list), f"kinds is {self.kinds!r}, but must be a list")
        for kind in self.kinds:
            require_choice("a kind", kind, ("tiles", "pointwise"))
        at_once = self.waves * self.wave * self.vector
        problem = f"elements is {self.elements}, but the block loads {at_once} at once"
        require(self.elements % at_once == 0, problem)

    @property
    def name(self) -> str:
        block = f"{self.elements}x{self.stages}_waves{self.waves}"
        return f"shape_{block}_vector{self.vector}_eu{self.waves_per_eu}"

    @property
    def loads(self) -> int:
        """That each thread has in flight."""
        return self.stages * self.elements // (self.waves * self.wave * self.vector)


def why_excluded(instance: str, excluded: Mapping[str, str]) -> str | None:
    """`instance` is ARCHITECTURE/NAME, and `excluded` has a reason for each pattern."""
    return next((why for pattern, why in excluded.items() if fnmatchcase(instance, pattern)), None)


def left_out(library: str, tiles: str = "all", root: Path = ROOT) -> dict[str, str]:
    """What the pin excludes, and with `tiles="ci"` the exhaustive rows too."""
    pin = pins(root)["composable_kernel" if library == "ck" else library]
    excluded = dict(pin.get("excluded", {}))
    tiled = list(architectures(library, root)) if library == "ck" else ["sm_90a"]
    for name in tiled if tiles == "ci" else ():
        rows = all_ck_tiles(name, root) if library == "ck" else all_cutlass_tiles(root)
        excluded |= {f"{name}/{row.name}": LEFT_TO_TEST_ALL for row in rows if row.exhaustive}
    return excluded


def tiles_of(build: Path) -> str:
    """The GENAI_OPS_TILES that a build folder was configured with."""
    record = build / "build.json"
    records = json.loads(record.read_text()).values() if record.exists() else ()
    return next((each["tiles"] for each in records if "tiles" in each), "all")


def ck_tiles(architecture: str, root: Path = ROOT, tiles: str = "all") -> list[CkTile]:
    """Those that the pinned CK builds."""
    excluded, rows = left_out("ck", tiles, root), all_ck_tiles(architecture, root)
    return [row for row in rows if not why_excluded(f"{architecture}/{row.name}", excluded)]


def cutlass_tiles(root: Path = ROOT, tiles: str = "all") -> list[CutlassTile]:
    """Those that the pinned CUTLASS builds."""
    excluded, rows = left_out("cutlass", tiles, root), all_cutlass_tiles(root)
    return [row for row in rows if not why_excluded(f"sm_90a/{row.name}", excluded)]


def _read_tiles(path: Path, kind: type[Tile], families: Iterable[str], rule: str) -> list[Tile]:
    """Each of `families` needs a row that takes any problem. `rule` says what such a row is."""
    tables = read_toml(path).items()
    tiles = [tile for name, rows in tables for tile in read_rows(path, name, rows, kind, name)]
    served = {tile.family for tile in tiles if tile.takes_any_problem and not tile.exhaustive}
    if lacking := [family for family in families if family not in served]:
        raise TableError(f"{path}: [[{lacking[0]}]] needs a row that takes any problem: {rule}")
    return tiles


def all_ck_tiles(architecture: str, root: Path = ROOT) -> list[CkTile]:
    # What no tile of these takes goes to their fallback.
    families = sorted(CK_FAMILIES.keys() - {"preshuffled", "mxfp4"})
    rule = "any_k, not exhaustive, and for blockwise a v1 pipeline"
    return _read_tiles(root / f"ck_ops/tiles/{architecture}.toml", CkTile, families, rule)


def all_cutlass_tiles(root: Path = ROOT) -> list[CutlassTile]:
    path = root / "cutlass_ops/tiles/sm_90a.toml"
    return _read_tiles(
        path, CutlassTile, CUTLASS_FAMILIES, "no cluster, fast_accum, for_groups or exhaustive"
    )


def launch_shapes(architecture: str, root: Path = ROOT) -> list[LaunchShape]:
    path = root / "gpu_ops/quantize/shapes.toml"
    row = architectures(root=root)[architecture]
    shapes = read_rows(path, row.shapes, read_toml(path).get(row.shapes, []), LaunchShape, row.wave)
    if not any(shape.vector == 1 and len(set(shape.kinds)) == 2 for shape in shapes):
        raise TableError(f"{path}: [[{row.shapes}]] needs a row with vector = 1 for both kinds")
    return shapes


if __name__ == "__main__":
    print(json.dumps(left_out(sys.argv[1], sys.argv[2])))
