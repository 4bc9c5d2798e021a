"""Decides which instances the new pin excludes, from those that did not build."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from tools.bump.library import Tile, architectures_of
from tools.tables import CK_FAMILIES, CK_LAST_RESORTS, CkTile


def matching(pattern: str, instances: list[str]) -> list[str]:
    return [instance for instance in instances if fnmatchcase(instance, pattern)]


def still_needed(allowed: dict[str, str], tried: list[str], failed: list[str]) -> dict[str, str]:
    """Of a pattern's instances, only those that failed stay excluded."""
    needed: dict[str, str] = {}
    for pattern, reason in allowed.items():
        if broken := matching(pattern, failed):
            is_whole = len(broken) == len(matching(pattern, tried))
            needed |= dict.fromkeys([pattern] if is_whole else broken, reason)
    return needed


def lost_last_resorts(rows: dict[str, Tile], kept: list[str]) -> list[str]:
    """Families that nothing could stand in for. An architecture may still be excluded whole."""
    tiles = {name: row for name in kept if isinstance(row := rows[name], CkTile)}
    general = {name: row for name, row in tiles.items() if row.takes_any_problem}
    served = {(name.partition("/")[0], row.family) for name, row in general.items()}
    return [
        f"{architecture} would have no {family} instance that takes any problem, and no fallback"
        for architecture in architectures_of(list(tiles))
        for family in CK_LAST_RESORTS
        if (architecture, family) not in served
    ]


@dataclass(frozen=True)
class LackingOp:
    """A family of which no instance builds."""

    family: str
    architectures: list[str]
    device_op: str
    ops: str
    fallback: str


def lacking_ops(rows: dict[str, Tile], tried: list[str], built: list[str]) -> list[LackingOp]:
    found = []
    for name, family in CK_FAMILIES.items():
        wanted, provided = (
            set(architectures_of([each for each in names if rows[each].family == name]))
            for names in (tried, built)
        )
        if lacking := sorted(wanted - provided):
            found.append(LackingOp(name, lacking, family.device_op, family.ops, family.fallback))
    return found
