"""The tables, where CK comes from, what a change rebuilds, and the kernels' use of registers."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from gpu.problems import TILES as BUILT_TILES
from gpu.problems import architecture_of
from simulated import BUILD
from support import ROOT
from tools import amd_kernels as kernels
from tools import sources
from tools.rows import TableError
from tools.tables import ck_tiles, cutlass_tiles, launch_shapes

TILES, SHAPES = "ck_ops/tiles/gfx942.toml", "gpu_ops/quantize/shapes.toml"
HOPPER, ARCHITECTURES = "cutlass_ops/tiles/sm_90a.toml", "gpu_ops/architectures.toml"


def test_every_row_is_linked_and_declares_its_spills(simulator):
    architecture = architecture_of(simulator)
    usages, problems = (
        kernels.linked_usage(BUILD, architecture),
        partial(kernels.problems, tiles=BUILT_TILES),
    )
    assert list(problems(usages, architecture)) == []
    instances = {row.name for row in ck_tiles(architecture, tiles=BUILT_TILES)}
    assert all(u.vector_registers > 16 and u.lds > 0 for u in usages if u.unit in instances)

    first = next(usage for usage in usages if usage.unit in instances)
    others = [usage for usage in usages if usage is not first]
    assert list(problems(others, architecture)) == [f"{first.unit} is not in the library"]
    for field in ("spills", "scalar_spills", "scratch", "lds"):
        worse = dataclasses.replace(first, **{field: 10**6})
        (problem,) = problems([*others, worse], architecture)
        assert f"{first.unit} " in problem


@pytest.mark.parametrize("library", sources.LANDMARKS)
def test_the_submodule_is_at_the_pin(library):
    pin = sources.pins()[library]
    listing = subprocess.check_output(["git", "ls-files", "-s", "third_party"], cwd=ROOT, text=True)
    assert f"160000 {pin['revision']} 0\tthird_party/{library}" in listing
    assert f"url = {pin['url']}" in (ROOT / ".gitmodules").read_text()


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    ignored = shutil.ignore_patterns(".*", "build", "docs", "python", "tests", *sources.LANDMARKS)
    return shutil.copytree(ROOT, root, ignore=ignored)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            TILES,
            "[[rowwise]]",
            "[[rowwise]]\nspill = 4",
            r"row 1 of \[\[rowwise\]\]: a key is 'spill'",
        ),
        (
            TILES,
            "[[rowwise]]",
            "[[rowwise]]\nspills = true",
            "spills is True, but must be an integer",
        ),
        (TILES, "waves = [1, 2]\n", "", "waves is missing"),
        (TILES, "[16, 32, 512]", "[16, 16]", r"tile is \[16, 16\], but must be 3 integers"),
        (TILES, "[16, 32, 512]", "[24, 32, 512]", "cannot share a side of 24"),
        (TILES, "intrawave-v1", "intrawave-v9", "pipeline is 'intrawave-v9'"),
        (TILES, "[[f32]]", "[[f32]]\nany_k = false", "needs a row that takes any problem"),
        (TILES, '"intrawave-v1"', '"interwave-v1"', "a preshuffled pipeline is intrawave"),
        (TILES, "[[int8]]", "[[int3]]", "the family is 'int3'"),
        (TILES, "[[f32]]", "[f32]", r"must start with \[\[f32\]\]"),
        (TILES, "mfma = 32", "mfma = ", r"gfx942\.toml: Invalid value \(at line \d+"),
        (TILES, "# CK", "#" * 2**20, "the file is over"),
        (HOPPER, "swap = true", "swap = false", "M is 16, but must be a multiple of 64"),
        (HOPPER, "cluster = [1, 2]", "cluster = [2, 2]", "a cluster has 1 or 2 blocks"),
        (HOPPER, "swap = true", "swap = 1", "swap is 1, but must be one of"),
        (HOPPER, "[[int8]]", "[[int8]]\nfast_accum = true", "fast_accum is True"),
        (HOPPER, "[[int8]]", "[[int8]]\nexhaustive = true", "needs a row that takes any problem"),
        (ARCHITECTURES, "units = 304", "units = 0", r"\[\[gfx942\]\]: units is 0"),
        (ARCHITECTURES, 'fp8 = "e4m3fnuz"', "", "fp8 is missing"),
        (ARCHITECTURES, "stall = ", "stal = ", "a key of cost is 'stal'"),
        (ARCHITECTURES, "resident = 4", "resident = 0.5", "resident is 0.5"),
        (SHAPES, "elements = 2048", "elements = 1000", "the block loads 2048 at once"),
        (
            SHAPES,
            "elements = 256\nstages = 4\nwaves = 4\nvector = 1",
            "elements = 2048\nstages = 4\nwaves = 4\nvector = 8",
            "repeats",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_table_names_its_row_and_cause(checkout, file, old, new, message):
    edit(checkout / file, old, new)
    readers = {TILES: ck_tiles, SHAPES: launch_shapes, HOPPER: lambda _, root: cutlass_tiles(root)}
    with pytest.raises(TableError, match=message):
        readers.get(file, launch_shapes)("gfx942", checkout)


def small_tree(folder, library="composable_kernel"):
    landmark = folder / sources.LANDMARKS[library]
    landmark.parent.mkdir(parents=True)
    landmark.write_text(f"// {folder.name}\n")
    return folder


@pytest.mark.parametrize("library", sources.LANDMARKS)
def test_where_a_library_comes_from(checkout, tmp_path, library):
    def origin(named=""):
        source = sources.find(library, str(named), checkout)
        return source and source.origin

    pin = sources.pins()[library]
    assert origin() is None
    if "package" in pin:
        small_tree(sources.unpacked(pin, checkout / ".toolchains"), library)
        assert origin() == f"the package {pin['package']}"
    small_tree(checkout / "third_party" / library, library)
    assert origin() == "the submodule"
    assert origin(small_tree(tmp_path / "mine", library)) == f"the folder {tmp_path / 'mine'}"
    with pytest.raises(TableError, match=f"is not a {library} tree"):
        origin(tmp_path)


# It notes what it compiles, and makes empty files.
CLANG = """#!/bin/sh
case "$1" in -print*) echo true; exit;; esac
while [ $# -gt 1 ]; do
  case "$1" in
    -o) : > "$2"; echo "$2" >> "$0.log";;
    -dependency-file) echo "${3%.d}: $0" > "$3";;
  esac
  shift
done
"""


def configure_ck(run, checkout, build, tree):
    options = ["CUTLASS=OFF", "SIMULATOR=OFF", "CK=ON", f"CK_DIR={tree}"]
    flags = (f"-DGENAI_OPS_{each}" for each in options)
    return run("cmake", "-S", checkout, "-B", build, "-GNinja", *flags)


def install_rocm(tmp_path, version):
    """Gives its compiler, and a function that runs a command with that ROCm."""
    tools, rocm = Path(sys.executable).parent, tmp_path / "rocm"
    clang, header = rocm / "llvm/bin/clang++", rocm / "include/hip/hip_runtime.h"
    for path, text in ((clang, CLANG), (header, ""), (rocm / ".info/version", version)):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    clang.chmod(0o755)
    environment = os.environ | {"ROCM_PATH": str(rocm), "PATH": f"{tools}:{os.environ['PATH']}"}
    return clang, lambda *command: subprocess.run(
        command, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("version", "built"),
    [
        ("6.2.4-139", []),
        ("6.4.1", ["gfx942"]),
        ("7.0.2", ["gfx942"]),
        ("7.10.0", ["gfx942", "gfx950"]),
    ],
)
def test_a_rocm_builds_only_what_it_is_new_enough_for(checkout, tmp_path, version, built):
    (_, run), build = install_rocm(tmp_path, version), tmp_path / "build"
    done = configure_ck(run, checkout, build, small_tree(tmp_path / "mine"))
    assert (done.returncode == 0, sorted(each.name for each in build.glob("units/*"))) == (
        bool(built),
        built,
    )
    assert ("gfx950 needs 7.2 or later" in " ".join(done.stderr.split())) == (len(built) < 2)
    if built:
        refused = json.loads((build / "build.json").read_text())["ck"]["refused"]
        assert set(refused) == {"gfx942", "gfx950"} - set(built)


def test_an_architecture_is_a_row_and_a_tile_table(checkout, tmp_path):
    table, build = checkout / ARCHITECTURES, tmp_path / "build"
    row = re.search(r"(?s)\[gfx950\].*?\n\n", table.read_text())[0]
    table.write_text(table.read_text() + row.replace("[gfx950]", "[gfx999]").replace("256", "99"))
    shutil.copy(checkout / TILES, checkout / "ck_ops/tiles/gfx999.toml")
    _, run = install_rocm(tmp_path, "7.2.0")
    done = configure_ck(run, checkout, build, small_tree(tmp_path / "mine"))
    assert done.returncode == 0, done.stderr
    commands = run("ninja", "-C", build, "-t", "commands", "ck_ops_gfx999").stdout
    assert re.search("-DCK_USE_OCP_FP8=1 .*--offload-arch=gfx999", commands)
    assert "{99, 163840, 2048, 1, 0," in (build / "generated/gfx999/candidates.cpp").read_text()
    assert "gfx999" in json.loads((build / "build.json").read_text())["ck"]["known_architectures"]


def test_ci_builds_every_family_on_every_architecture():
    for name in ("gfx942", "gfx950"):
        assert {row.family for row in ck_tiles(name, tiles="ci")} == {
            row.family for row in ck_tiles(name)
        }
    assert {row.family for row in cutlass_tiles(tiles="ci")} == {
        row.family for row in cutlass_tiles()
    }


def test_an_installed_rocm_is_used_and_a_changed_row_recompiles_one_instance(checkout, tmp_path):
    build, rocm, ck = tmp_path / "build", tmp_path / "rocm", small_tree(tmp_path / "mine")
    clang, run = install_rocm(tmp_path, "7.2.0")

    def compiled():
        clang.with_suffix(".log").write_text("")
        run("ninja", "-C", build, "build.ninja")
        targets = re.findall(
            r"(?m)^units/\S+\.hsaco", run("ninja", "-C", build, "-t", "targets", "all").stdout
        )
        assert run("ninja", "-C", build, *targets).returncode == 0
        return {Path(line).stem for line in clang.with_suffix(".log").read_text().split()}

    configure = ["cmake", "-S", checkout, "-B", build, "-GNinja", "-DGENAI_OPS_CK=ON"]
    configure += ["-DGENAI_OPS_CUTLASS=OFF"]
    configure += ["-DGENAI_OPS_SIMULATOR=OFF", "-DGENAI_OPS_AMD_ARCHITECTURES=gfx942"]
    assert "found no CK headers" in " ".join(run(*configure).stderr.split())
    assert run(*configure, f"-DGENAI_OPS_CK_DIR={ck}").returncode == 0
    record = json.loads((build / "build.json").read_text())["ck"]
    assert (record["origin"], record["is_pinned"]) == (f"the folder {ck}", False)
    assert record["compiler"] == f"the ROCm in {rocm}"

    assert compiled() > {row.name for row in ck_tiles("gfx942")}
    edit(checkout / TILES, "[[rowwise]]", "[[rowwise]]\nspills = 1")
    assert compiled() == set()
    edit(checkout / TILES, "[16, 32, 512]", "[16, 32, 1024]")
    assert compiled() == {ck_tiles("gfx942", checkout)[0].name}
