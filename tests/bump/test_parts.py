"""A bump's reasoning, on small inputs."""

import pytest
import torch

from bump.checkouts import small_ck
from simulated import BUILD
from support import ROOT
from tools import amd_kernels
from tools.bump import checks, exclusions, headers, machine_code, numerics
from tools.bump.library import CK, CUTLASS
from tools.bump.machine_code import Instruction
from tools.bump.report import BuildError, Report
from tools.bump.side import Side
from tools.tables import CK_FAMILIES, ck_tiles, cutlass_tiles


def test_only_headers_that_we_reach_are_listed(tmp_path):
    sides = []
    for name, text in (("old", "int a;\n"), ("new", "int b;\nint c;\n")):
        tree = small_ck(tmp_path / name, f'#include "near.hpp"\n#include "ck/{name}.hpp"\n')
        for header in ("near", "unused", name):
            (tree / f"include/ck/{header}.hpp").write_text(text)
        sides.append(headers.reached(ROOT / "ck_ops", tree))
    assert [tuple(vars(change).values()) for change in headers.changes(*sides)] == [
        ("ck/ck.hpp", "changed", 1, 1),
        ("ck/near.hpp", "changed", 2, 1),
        ("ck/new.hpp", "added", 2, 0),
        ("ck/old.hpp", "removed", 0, 1),
    ]
    cause = headers.probable_cause(
        "a.h:1:1: fatal error: 'ck/old.hpp' file not found", *sides, tree
    )
    assert cause == "ck/old.hpp is gone; the closest name is ck/new.hpp"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "/src/a.h:3:9: error: no member named 'group_count_' in 'Argument'",
            "group_count_ was probably renamed to num_groups_",
        ),
        (
            '/src/a.h(3): error: namespace "gemm" has no member "group_count_"',
            "group_count_ was probably renamed to num_groups_",
        ),
        (
            "/src/a.h:3:9: error: no member named 'MakeInvoker' in 'Op'",
            "MakeInvoker is gone from b.hpp",
        ),
        ("/src/a.h:3:9: error: expected ';' after 'int'", ""),
    ],
)
def test_the_first_error_and_its_cause(tmp_path, line, cause):
    output = (
        f"clang++ -Werror -c a.hip\nIn file included from a.hip:1:\n{line}\nb.h:1:1: error: later\n"
    )
    error = headers.first_error(output, "/src")
    assert error == line.removeprefix("/src/")
    old = {"a.hpp": "int group_count_;", "b.hpp": "void MakeInvoker();"}
    assert (
        headers.probable_cause(error, old, {"a.hpp": "int num_groups_;", "b.hpp": "void"}, tmp_path)
        == cause
    )


def test_pages_of_template_arguments_are_cut():
    error = headers.first_error(
        "a.h:1:1: error: no member named 'Run' in 'Op<" + "int, " * 999 + "int>' (aka 'X')"
    )
    assert error == "a.h:1:1: error: no member named 'Run' in 'Op<...>'"


def test_an_exclusion_shrinks_to_what_still_fails():
    tried, allowed = ["a/x", "a/y", "b/x", "b/y", "c/x"], {"a/*": "1", "b/*": "2", "c/x": "3"}
    assert exclusions.still_needed(allowed, tried, ["a/x", "a/y", "b/y"]) == {
        "a/*": "1",
        "b/y": "2",
    }


def test_what_has_no_fallback_cannot_be_excluded():
    rows = CK.instances(ROOT)
    assert (
        exclusions.lost_last_resorts(
            rows, [name for name in rows if "950" in name and "rowwise" not in name]
        )
        == []
    )
    (problem,) = exclusions.lost_last_resorts(
        rows, [name for name in rows if "942/int8_" not in name]
    )
    assert problem.startswith("gfx942 would have no int8 instance")


def test_the_report_names_each_op_that_a_tree_cannot_provide():
    rows = CK.instances(ROOT)
    built = [name for name in rows if "/preshuffled" not in name and "950/blockwise" not in name]
    built = [name for name in built if "rowwise_256x" not in name]  # Other rows stand in for these.
    lacking = exclusions.lacking_ops(rows, list(rows), built)
    assert [(each.family, each.architectures) for each in lacking] == [
        ("preshuffled", ["gfx942", "gfx950"]),
        ("blockwise", ["gfx950"]),
    ]
    text = Report("CK", {}, {}, [], tried=len(rows), lacking=lacking).as_markdown()
    (line,) = (line for line in text.splitlines() if "BPreshuffle" in line)
    assert "f8f8bf16_rowwise_preshuffle" in line


@pytest.mark.parametrize("family", CK_FAMILIES.values(), ids=CK_FAMILIES)
def test_a_family_includes_only_its_own_op(family):
    folder = ROOT / "ck_ops/families"
    text = (folder / f"{family.header}.h").read_text()
    assert f"device::{family.device_op}<" in text
    assert text.count("/device/impl/") == 1
    shared = [*(ROOT / "ck_ops").glob("*.h*"), folder / "kernel.h"]
    assert not [path for path in shared if "/device/impl/" in path.read_text()]


def test_rounding_is_told_from_another_order_of_summing_and_from_a_fault():
    exact = torch.randn(4000)
    nearest, truncated = (
        exact.bfloat16(),
        (exact.view(torch.int32) >> 16).short().view(torch.bfloat16),
    )
    same, cut, reordered, wrong = (
        numerics.difference("", nearest, new)
        for new in (nearest, truncated, (exact * (1 + 1e-5)).bfloat16(), -nearest)
    )
    assert same.differing == 0
    assert 1800 < cut.differing == cut.nearer_to_zero < 2200
    assert (reordered.differing > 0, wrong.differing, wrong.largest_steps > 1000) == (
        True,
        4000,
        True,
    )
    assert [each.looks_like_rounding for each in (same, cut, reordered, wrong)] == [
        False,
        True,
        False,
        False,
    ]


def test_the_main_loop_is_the_innermost_that_multiplies():
    names = [
        "s_load",
        "v_mfma",
        "ds_read",
        "v_mfma",
        "buffer_load",
        "s_cbranch",
        "v_mfma",
        "v_add",
        "s_cbranch",
    ]
    code = [Instruction(i, name, {5: 2, 8: 0}.get(i)) for i, name in enumerate(names)]
    mix = {kind: count for kind, count in machine_code.main_loop(iter([code])).items() if count}
    assert mix == {"loop: matrix": 1, "loop: memory": 1, "loop: LDS": 1, "loop: scalar": 1}


@pytest.mark.parametrize(
    ("registers", "lds", "waves"),
    [(64, 0, 8), (129, 0, 3), (512, 0, 1), (64, 32768, 2), (64, 32769, 1)],
)
def test_occupancy(registers, lds, waves):
    usage = amd_kernels.Usage("", 1, registers, 0, 0, 0, 0, lds)
    assert machine_code.waves_per_simd(usage, 4, 65536) == waves


def test_a_real_main_loop_holds_one_step_of_k(simulated_as):
    simulated_as("gfx942")
    row = next(row for row in ck_tiles("gfx942") if row.family == "int8")
    figures = machine_code.figures_of(BUILD / CK.code_object(f"gfx942/{row.name}"), "gfx942", row)
    (m, n, k), waves = row.tile, row.waves[0] * row.waves[1]
    assert figures["loop: matrix"] == m * n * k // (waves * 16 * 16 * 32)
    assert figures["loop: memory"] == (m + n) * k // (waves * 64 * 16)


@pytest.mark.parametrize("family", ["rowwise", "blockwise"])
def test_a_hopper_kernels_main_loop(simulated_as, family):
    simulated_as("sm_90a")
    row = next(row for row in cutlass_tiles() if row.family == family)
    figures = machine_code.figures_of(
        BUILD / CUTLASS.code_object(f"sm_90a/{row.name}"), "sm_90a", row
    )
    assert figures["loop: matrix"] == row.tile[2] // 32
    assert figures["loop: memory"] == 0  # Another warp loads, and the results come after the loop.


def test_a_trees_words_stay_text_in_the_report():
    words = "a | b `c` <img src=x> \\| \x1b[0m\n# @someone"
    report = Report(
        "CK", {}, {}, [], tried=1, errors=[BuildError(["unit"], words, "")], excluded={"*": words}
    )
    rows = [line for line in report.as_markdown().splitlines() if "someone" in line]
    assert [(row.count("|"), row.count("`"), row.isprintable()) for row in rows] == [
        (4, 4, True),
        (3, 4, True),
    ]


def test_with_a_gpu_the_paired_benchmark_runs_on_both_sides(tmp_path, monkeypatch):
    """The CPU stands in for the GPU."""
    sides = [Side(CK, ROOT, tmp_path / name, tmp_path, {}) for name in ("old", "new")]
    for side in sides:
        side.source.mkdir(parents=True)
        side.libraries.mkdir()
        (side.libraries / "build.json").write_text("{}")
    run = checks.Checks(*sides, {}, Report("CK", {}, {}, []))
    run.gpus = ["cpu"]
    monkeypatch.setattr(checks, "BENCHMARK", ("--shapes=1x64x64", "--processes=2", "--seconds=0.1"))
    run.benchmark()
    assert "verdict" in run.report.benchmark
    assert "Fp8Linear 1x64x64" in run.report.benchmark
    assert "does not run" not in "".join(run.report.problems)
