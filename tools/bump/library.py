"""What a bump must know about each library."""

from dataclasses import dataclass
from pathlib import Path

from tools import tables
from tools.architectures import architectures
from tools.tables import CkTile, CutlassTile

Tile = CkTile | CutlassTile


class Refusal(Exception):
    """The bump cannot start, or cannot go on, for a reason that is not the candidate's."""


@dataclass(frozen=True)
class Library:
    name: str
    """As the command line, the back end and the tuning cache spell it."""
    pin: str
    simulators: dict[str, str]
    """For each architecture, the back end that runs without a GPU."""
    instance_tests: str

    @property
    def title(self) -> str:
        return self.name.upper()

    @property
    def folder(self) -> str:
        return f"{self.name}_ops"

    def instances(self, root: Path) -> dict[str, Tile]:
        """By ARCHITECTURE/NAME, excluded or not."""
        return {
            f"{architecture}/{row.name}": row
            for architecture in self.simulators
            for row in (
                tables.all_ck_tiles(architecture, root)
                if self is CK
                else tables.all_cutlass_tiles(root)
            )
        }

    def products(self, architecture: str) -> list[str]:
        """The real library and the simulated one, within a build folder."""
        if self is CK:
            return [f"ck_ops/libck_{kind}_{architecture}.so" for kind in ("ops", "sim")]
        return ["cutlass_ops/libcutlass_ops.so", "cutlass_ops/libcutlass_sim_sm90.so"]

    def code_object(self, instance: str) -> str:
        return f"units/{instance}.hsaco" if self is CK else f"units/cuda/{Path(instance).name}.o"


def architectures_of(instances: list[str]) -> list[str]:
    return sorted({instance.partition("/")[0] for instance in instances})


CK = Library(
    "ck",
    "composable_kernel",
    {name: f"ck-sim-{name}" for name in architectures("ck")},
    "tests/gpu/test_instances.py::test_each_instance_on_ragged_edges_and_several_steps_of_k",
)
CUTLASS = Library(
    "cutlass",
    "cutlass",
    {"sm_90a": "cutlass-sim-sm90"},
    "tests/gpu/test_cutlass.py::test_each_instance_on_more_tiles_than_the_device_takes",
)
LIBRARIES = {library.name: library for library in (CK, CUTLASS)}
