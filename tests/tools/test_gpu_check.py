"""`make gpu-check`, as far as it goes without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT


def gpu_check(out, *options):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [sys.executable, "-m", "tools.gpu_check", "--out", out, *options]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_rehearsal_builds_benchmarks_and_tests(tmp_path):
    done = gpu_check(tmp_path / "out.json", "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "out.json").read_text())
    assert list(found["steps"]) == ["configure", "build", "install", "bench", "test"]
    assert (found["tests"]["count"] > 0, found["tests"]["failures"]) == (True, {})
    assert found["bench"]["rows"][0]["contenders"]["ours"]["samples"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_fails_at_once(tmp_path):
    done = gpu_check(tmp_path / "out.json")
    assert done.returncode == 1
    assert "== find the GPU" in done.stdout or "needs CUTLASS's headers" in done.stderr
    assert "== build" not in done.stdout
