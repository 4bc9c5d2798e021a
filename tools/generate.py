"""Turns a table's rows into translation units, and prints their paths for CMake.

A file whose text is unchanged is left alone, so a changed row recompiles only itself.
"""

import argparse
import sys
from pathlib import Path

from tools.tables import CK_FAMILIES, CkTile, LaunchShape, TableError, ck_tiles, launch_shapes


def _unit(header: str, namespace: str, body: str) -> str:
    return f'#include "{header}"\n\nnamespace genai_ops::{namespace} {{\n{body}\n}}\n'


def _ck_tile(row: CkTile) -> str:
    numbers = ", ".join(map(str, (*row.tile, *row.waves, row.mfma, row.store)))
    return f"Tile{{{numbers}, Pipeline::{row.pipeline.replace('-', '_')}, {int(row.any_k)}}}"


def ck_sources(rows: list[CkTile]) -> dict[str, str]:
    sources = {
        f"{row.name}.hip": _unit(
            f"ck_ops/families/{CK_FAMILIES[row.family]}.h",
            "ck_ops",
            f"void {row.name}(const Work& work) {{ {row.family}<{_ck_tile(row)}>(work); }}",
        )
        for row in rows
    }
    lines = [f"void {row.name}(const Work&);" for row in rows]
    lines.append("std::span<const Instance> instances() {\nstatic constexpr Instance kAll[] = {")
    lines += [
        f'{{"{row.name}", Family::{row.family}, {_ck_tile(row)}, {row.max_m}, {row.min_tiles}, '
        f"{row.name}}},"
        for row in rows
    ]
    lines.append("};\nreturn kAll;\n}")
    return sources | {"instances.cpp": _unit("ck_ops/instance.h", "ck_ops", "\n".join(lines))}


def shape_sources(rows: list[LaunchShape]) -> dict[str, str]:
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
    table = _unit("gpu_ops/quantize/candidates.h", "gpu", "\n".join(lines))
    return sources | {"candidates.cpp": table}


def write(folder: Path, sources: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        path = folder / name
        if not path.exists() or path.read_text() != text:
            draft = path.with_suffix(".draft")
            draft.write_text(text)
            draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["ck", "shapes"])
    parser.add_argument("architecture")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        if options.table == "ck":
            sources = ck_sources(ck_tiles(options.architecture))
        else:
            sources = shape_sources(launch_shapes(options.architecture))
    except TableError as error:
        sys.exit(str(error))
    write(options.folder, sources)
    print(*(options.folder / name for name in sources), sep=";", end="")


if __name__ == "__main__":
    main()
