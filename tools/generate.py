"""Turns a table's rows into translation units, and prints their paths for CMake.

A file whose text is unchanged is left alone, so a changed row recompiles only itself.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tools import tables
from tools.architectures import COSTS, Architecture, architectures
from tools.rows import TableError
from tools.tables import CK_FAMILIES, CkTile, CutlassTile, LaunchShape, Tile


def _unit(header: str, namespace: str, body: str) -> str:
    return f'#include "{header}"\n\nnamespace genai_ops::{namespace} {{\n{body}\n}}\n'


def _ck_tile(row: CkTile) -> str:
    numbers = ", ".join(map(str, (*row.tile, *row.waves, row.mfma)))
    return f"Tile{{{numbers}, Pipeline::{row.pipeline.replace('-', '_')}, {int(row.any_k)}}}"


def _instances(
    library: str, rows: Sequence[Tile], fields_of: Callable[[Tile], str], more: Sequence[str] = ()
) -> str:
    header = "ck_ops/instance.h" if library == "ck_ops" else "cutlass_ops/select.h"
    parameters = "const Work&, void*" if library == "ck_ops" else "Work"
    lines = list(more) + [f"void {row.name}({parameters});" for row in rows]
    lines.append("std::span<const Instance> instances() {")
    if rows:
        lines.append("static constexpr Instance kAll[] = {")
        lines += [f'{{"{row.name}", Family::{row.family}, {fields_of(row)}}},' for row in rows]
    lines.append("};\nreturn kAll;\n}" if rows else "return {};\n}")
    return _unit(header, library, "\n".join(lines))


def _machine(row: Architecture) -> str:
    numbers = row.units, row.shared_kib << 10, row.products, *(COSTS | row.cost).values()
    return f"{{{', '.join(map(str, numbers))}}}"


def _ck_unit(row: CkTile) -> str:
    """The family's header is written for the kFamily and kTile that come before it."""
    lines = (
        f"constexpr Family kFamily = Family::{row.family};",
        f"constexpr Tile kTile = {_ck_tile(row)};",
        f"void {row.name}(const Work& w, void* stream) {{ launch<kFamily, kTile>(w, stream); }}",
    )
    return (
        _unit("ck_ops/families/kernel.h", "ck_ops", "\n".join(lines))
        + "\n#ifdef __HIP_DEVICE_COMPILE__\n"
        + f'#include "ck_ops/families/{CK_FAMILIES[row.family].header}.h"\n#endif\n'
    )


def ck_sources(rows: list[CkTile]) -> dict[str, str]:
    sources = {f"{row.name}.hip": _ck_unit(row) for row in rows}
    return sources | {
        "instances.cpp": _instances("ck_ops", rows, lambda row: f"{_ck_tile(row)}, {row.name}")
    }


def _cutlass_tile(row: CutlassTile) -> str:
    numbers = ", ".join(map(str, (*row.tile, *row.cluster)))
    return f"Tile{{{numbers}, Schedule::{row.schedule}, {int(row.swap)}, {int(row.fast_accum)}}}"


def _cutlass_unit(row: CutlassTile) -> str:
    kernel = f"GENAI_HOPPER_KERNEL({row.name}, Family::{row.family}, {_cutlass_tile(row)})"
    # CuTe keeps WGMMA's other widths apart, since they take long to compile.
    is_usual = row.tile[0 if row.swap else 1] in (16, 32, 64, 96, 128, 192, 256)
    widths = "" if is_usual else "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n"
    return widths + _unit("cutlass_ops/hopper/kernel.h", "cutlass_ops", kernel)


def cutlass_sources(rows: list[CutlassTile]) -> dict[str, str]:
    gpus = architectures("cutlass").items()
    machines = [f"const gpu::Machine {name}{_machine(row)};" for name, row in gpus]

    def fields_of(row: CutlassTile) -> str:
        return f"{_cutlass_tile(row)}, {row.name}, {int(row.for_groups)}"

    table = _instances("cutlass_ops", rows, fields_of, machines)
    return {f"{row.name}.cu": _cutlass_unit(row) for row in rows} | {"instances.cpp": table}


def shape_sources(rows: list[LaunchShape], usual: Architecture) -> dict[str, str]:
    sources = {
        f"{row.name}.cu": _unit(
            "gpu_ops/quantize/shaped.h",
            "gpu",
            f"ShapedOps {row.name}() {{ return shaped_ops<LaunchShape<"
            f"{row.waves}, {row.vector}, {row.loads}, {row.waves_per_eu}>>(); }}",
        )
        for row in rows
    }
    lines = [f"ShapedOps {row.name}();" for row in rows]
    lines.append("std::span<const Candidate> candidates() {\nstatic const Candidate kAll[] = {")
    lines += [
        f'{{"{row.name}", {row.vector}, {int("tiles" in row.kinds)}, '
        f"{int('pointwise' in row.kinds)}, {row.name}()}},"
        for row in rows
    ]
    lines.append("};\nreturn kAll;\n}")
    lines.append(f"Machine usual_machine() {{ return {_machine(usual)}; }}")
    table = _unit("gpu_ops/quantize/candidates.h", "gpu", "\n".join(lines))
    return sources | {"candidates.cpp": table}


def write(folder: Path, sources: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        path = folder / name
        # An unchanged file keeps its time. One that was cut short differs, and is written again.
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


SOURCES: dict[str, Callable[[str, str], dict[str, str]]] = {
    "ck": lambda name, tiles: ck_sources(tables.ck_tiles(name, tiles=tiles)),
    "cutlass": lambda name, tiles: cutlass_sources(
        tables.cutlass_tiles(tiles=tiles) if name == "sm_90a" else []
    ),
    "shapes": lambda name, _: shape_sources(tables.launch_shapes(name), architectures()[name]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=SOURCES)
    parser.add_argument("architecture")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tiles", choices=("all", "ci"), nargs="?", default="all")
    options = parser.parse_args()
    try:
        sources = SOURCES[options.table](options.architecture, options.tiles)
    except TableError as error:
        sys.exit(str(error))
    write(options.folder, sources)
    print(*(options.folder / name for name in sources), sep=";", end="")


if __name__ == "__main__":
    main()
