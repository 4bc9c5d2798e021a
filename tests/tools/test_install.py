"""The wheel, a source archive and an install from a git URL each work outside the checkout."""

import re
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from genai_ops.runtime.libraries import FOLDER
from support import ROOT, run_program, table_rows

pytestmark = pytest.mark.slow

SHARES_THE_POOL = """
import os, re, torch, genai_ops
torch.set_num_threads(2)
x = torch.ones(512, 512)
(x + x).sum()
threads = len(os.listdir("/proc/self/task"))
genai_ops.nn.Fp8Linear(512, 512)(x)
assert len(os.listdir("/proc/self/task")) == threads
(runtime,) = set(re.findall(r"/.*libgomp.*", open("/proc/self/maps").read()))
assert "/torch/" in runtime
print(genai_ops._core.__file__)
"""


def audited_wheel(_):
    found = list(ROOT.glob("dist/*.whl"))
    assert len(found) == 1, "`make wheel` builds it"
    return found[0]


def source_archive(folder):
    run_program(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


def test_what_the_wheel_holds():
    wheel = audited_wheel(None)
    assert re.search(r"-cp310-abi3-manylinux_2_\d+_", wheel.name)
    names = [Path(each) for each in zipfile.ZipFile(wheel).namelist()]
    libraries = {each.name for each in names if ".so" in each.suffixes}
    assert libraries == {each.name for each in FOLDER.glob("*.so")}
    others = {"py.typed", "report.html", "genai_ops.h", "genai_opsConfig.cmake"}
    assert others < {each.name for each in names}


@pytest.mark.parametrize(
    ("source", "runs_the_demo"),
    [
        (audited_wheel, False),
        pytest.param(source_archive, False, marks=pytest.mark.exhaustive),
        pytest.param(git_url, True, marks=pytest.mark.exhaustive),
    ],
)
def test_install(tmp_path, source, runs_the_demo):
    home = tmp_path / "venv"
    venv.create(home)
    python, command = home / "bin/python", home / "bin/genai-ops"
    # Borrows every package but the editable install, whose .pth file is not followed.
    site = next(home.glob("lib/python*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = "-m", "pip", "install", "--no-deps", "--ignore-installed", source(tmp_path)
    without_a_compiler = {"cwd": tmp_path, "PATH": str(home / "bin")}
    run_program(
        python, *install, **without_a_compiler if source is audited_wheel else {"cwd": tmp_path}
    )

    assert run_program(python, "-c", SHARES_THE_POOL, **without_a_compiler).startswith(str(site))
    package = Path(run_program(command, "info", "--cmake-dir", **without_a_compiler).strip())
    assert package == site / "genai_ops/cmake"
    cmake = Path(sys.executable).with_name("cmake")
    run_program(
        cmake, ROOT / "examples/gemm", "-Bbuild", f"-Dgenai_ops_DIR={package}", cwd=tmp_path
    )
    run_program(cmake, "--build", "build", cwd=tmp_path)
    assert run_program("build/gemm", cwd=tmp_path).startswith("rowwise on ")
    if runs_the_demo:
        output = run_program(command, "demo", "--recipe", "rowwise", **without_a_compiler)
        ratios = {row[0]: row[-1] for row in table_rows(output)}
        assert float(ratios["tokens per second"]) > 0
        assert 0.5 < float(ratios["weight memory, MiB"]) < 0.65
        assert 0.95 < float(ratios["perplexity"]) < 1.1
        assert "Fp8Linear 1x4096x4096" in ratios
