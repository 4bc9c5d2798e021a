"""The AMD simulator catches faults. Each test rebuilds a part with one, and relinks the library."""

import re
from contextlib import nullcontext

import pytest

import genai_ops
from genai_ops._backends import LIBRARIES
from genai_ops._libraries import SimulatedLibrary
from gpu.problems import check_family, check_instance, ck_tiles
from gpu.rebuilding import changed_copy, run_again
from simulated import BUILD, units_run
from support import ROOT
from tools.generate import ck_sources
from tools.tables import CK_FAMILIES, CK_LAST_RESORTS

LIBRARY = "ck_ops/libck_sim_gfx942.so"
SWAP = "std::swap(work.whole.x_scale, work.whole.w_scale)"
BARRIER = re.compile(r"^.*call void @llvm\.amdgcn\.s\.barrier\(\).*\n", re.M)


def tile(family, index):
    return [row for row in ck_tiles("gfx942") if row.family == family][index]


@pytest.fixture
def relinked(simulated_as, tmp_path, monkeypatch):
    """Switches to the library with one of its objects replaced."""
    simulated_as("gfx942")

    def switch(original, replacement):
        library = tmp_path / f"lib{len(list(tmp_path.iterdir()))}.so"
        run_again(LIBRARY, {original: replacement, f"-o {LIBRARY}": f"-o {library}"})
        monkeypatch.setitem(LIBRARIES, "planted", SimulatedLibrary(library, "cpu"))
        return genai_ops.use_backend("planted")

    return switch


@pytest.fixture
def check_with(relinked):
    def check(row, original, replacement):
        with relinked(original, replacement):
            check_instance(row, stored="contiguous")  # A guard page would end the whole run.

    return check


def test_every_family_falls_back_when_its_instances_are_excluded(relinked, tmp_path):
    kept = [
        row for row in ck_tiles("gfx942") if row.family in CK_LAST_RESORTS and row.takes_any_problem
    ]
    (source := tmp_path / "instances.cpp").write_text(ck_sources(kept)["instances.cpp"])
    original = "ck_ops/CMakeFiles/ck_host_gfx942.dir/__/generated/gfx942/instances.cpp.o"
    run_again(
        original, {original: tmp_path / "few.o", f"{BUILD}/generated/gfx942/instances.cpp": source}
    )
    with relinked(original, tmp_path / "few.o"):
        for family in CK_FAMILIES:
            check_family(family, 21, 128, 1024)
            assert len(units_run("planted") - {"table", "copies", "widen", "reduce"}) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"work.whole = first.whole;": f"work.whole = first.whole, {SWAP};"},
        {"work.whole = first.whole;": "work.whole = first.whole, work.whole.w.row_bytes -= 16;"},
    ],
    ids=["none", "swapped scales", "a wrong stride"],
)
def test_a_fault_in_the_arguments(check_with, tmp_path, changes):
    source = ROOT / "ck_ops/backend.cpp"
    planted = changed_copy(source, tmp_path, changes)
    original = "ck_ops/CMakeFiles/ck_host_gfx942.dir/backend.cpp.o"
    run_again(original, {str(source): planted, original: tmp_path / "planted.o"})
    with pytest.raises(AssertionError, match="not equal") if changes else nullcontext():
        check_with(tile("rowwise", 0), original, tmp_path / "planted.o")


@pytest.mark.parametrize("place", range(5))
def test_a_missing_barrier(check_with, tmp_path, place):
    row = next(
        row for row in ck_tiles("gfx942") if (row.family, row.tile[:2]) == ("blockwise", [64, 128])
    )
    stem, planted = BUILD / "units/gfx942" / row.name, tmp_path / row.name
    module, target = stem.with_suffix(".ll").read_text(), f"units/gfx942/{row.name}.sim.o"
    barrier = list(BARRIER.finditer(module))[place]
    module = module[: barrier.start()] + module[barrier.end() :]
    planted.with_suffix(".ll").write_text(module)
    run_again(target, {str(stem): planted})
    with pytest.raises(AssertionError, match="not equal"):
        check_with(row, target, f"{planted}.sim.o")
