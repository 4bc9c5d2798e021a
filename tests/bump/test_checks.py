"""Reduced bumps to other trees of CK, with the real compiler and the real simulator."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from bump import trees
from bump.checkouts import commit, copy_of_the_checkout, state_of
from simulated import BUILD
from tools import sources
from tools.tables import ck_tiles

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.usefixtures("needs_ck")]
FIRST = {row.family: f"gfx942/{row.name}" for row in reversed(ck_tiles("gfx942"))}
DENSE = FIRST["int8"]


@pytest.fixture
def needs_ck(simulated_as):
    simulated_as("gfx942")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """It borrows this one's tools and build. The tests share a work folder, as reruns would."""
    root = copy_of_the_checkout(tmp_path_factory.mktemp("bump") / "checkout")
    (root / "build").mkdir()
    (root / "build/package").symlink_to(BUILD)
    (root / ".toolchains").symlink_to(sources.TOOLCHAINS)
    return root


@pytest.fixture(scope="module")
def real_tree(tmp_path_factory):
    return trees.of_flash_attn(tmp_path_factory.mktemp("flash-attn"))


def start(checkout, *arguments):
    command = [
        sys.executable,
        "-m",
        "genai_ops.cli",
        "bump",
        "ck",
        "--work",
        checkout.parent / "work",
    ]
    environment = os.environ | {"GENAI_OPS_CK_DIR": sources.find("composable_kernel").path}
    return subprocess.Popen(
        [*command, *arguments],
        cwd=checkout,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def bump(checkout, status, *arguments):
    before = state_of(checkout)
    with start(checkout, *arguments) as process:
        output = process.communicate()[0]
    assert process.returncode == status, output
    assert state_of(checkout) == before
    return json.loads((checkout.parent / "work/report.json").read_text()), output


def test_an_interrupted_bump_to_a_real_tree_resumes_and_passes(checkout, real_tree):
    only = [f"--only={FIRST[name]}" for name in ("int8", "preshuffled", "blockwise")]
    arguments, before = ("--source", real_tree, *only), state_of(checkout)
    units = checkout.parent / "work/new/build/units/gfx942"
    with start(checkout, *arguments) as process:
        while not (done := list(units.glob("*.sim.o"))) and process.poll() is None:
            time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
        assert "the same command resumes" in process.communicate()[0]
    assert (process.returncode, state_of(checkout)) == (130, before)
    compiled = done[0].with_suffix("").with_suffix(".ll")
    made_at = compiled.stat().st_mtime_ns

    report, output = bump(checkout, 0, *arguments)
    assert compiled.stat().st_mtime_ns == made_at
    assert report["tests"]["new"] == {"count": 3, "failures": {}}
    assert [each["differing"] for each in report["bits"]] == [0, 0, 0]
    assert "This is a static check" in output


def test_a_lost_op_breaks_one_family_and_exclusions_are_retried(checkout, tmp_path):
    tree = trees.copy_of_the_pin(tmp_path / "projects/composablekernel")
    for path in list(tree.rglob("*preshuffle*")):
        path.unlink()
    revision = commit(tmp_path)
    pins = checkout / "third_party/pins.toml"
    text, times = pins.read_text(), (pins.stat().st_atime_ns, pins.stat().st_mtime_ns)
    pins.write_text(text + f'[composable_kernel.excluded]\n"{FIRST["blockwise"]}" = "it crashed"\n')
    os.utime(pins, ns=times)
    families = ("blockwise", "preshuffled")
    try:
        report, output = bump(
            checkout,
            0,
            revision,
            "--url",
            tmp_path,
            *(f"--only={FIRST[name]}" for name in families),
            "--exclude=*/preshuffled_*=it has none",
        )
    finally:
        pins.write_text(text)
        os.utime(pins, ns=times)
    assert (report["tried"], report["built"]) == (2, 1)
    assert report["excluded"] == {"*/preshuffled_*": "it has none"}
    assert [each["family"] for each in report["lacking"]] == ["preshuffled"]
    assert "f8f8bf16_rowwise_preshuffle" in output
    assert report["readded"] == [FIRST["blockwise"]]
    assert report["tests"]["new"] == {"count": 1, "failures": {}}


def test_a_hook_that_stops_applying_fails_the_build(checkout, tmp_path):
    trees.rename(trees.copy_of_the_pin(tmp_path), "make_dynamic_buffer", "make_buffer")
    report, _ = bump(checkout, 1, "--source", tmp_path, "--only", DENSE)
    (error,) = report["errors"]
    assert "CK no longer uses a buffer as ck_compat.h expects" in error["error"]


def test_an_unknown_rename_fails_and_names_the_symbol(checkout, tmp_path):
    trees.rename(
        trees.copy_of_the_pin(tmp_path), "DeviceGemmMultiD_Xdl_CShuffle_V3", "DeviceGemmXdlMultiD"
    )
    report, output = bump(checkout, 1, "--source", tmp_path, "--only", DENSE)
    (error,) = report["errors"]
    assert error["error"].startswith("ck_ops/families/dense.h:")
    assert (
        error["cause"]
        == "DeviceGemmMultiD_Xdl_CShuffle_V3 was probably renamed to DeviceGemmXdlMultiD"
    )
    assert len(output.splitlines()) < 60


def test_a_numeric_fault_and_a_spill_are_each_caught(checkout, real_tree, tmp_path):
    trees.lose_the_end_of_k(trees.copy_of(real_tree, tmp_path))
    trees.spill(tmp_path)
    report, output = bump(checkout, 1, "--source", tmp_path, "--only", DENSE)
    assert report["built"] == 1
    assert [len(side["failures"]) for side in report["tests"].values()] == [0, 1]
    assert report["problems"][0] == "Tests fail on the new pin."
    assert report["bits"][0]["largest_steps"] > 100
    assert "rounding mode" not in output
    assert f"{DENSE} has spills = " in report["problems"][1]
    assert "spills 0 → " in output
