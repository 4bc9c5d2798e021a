"""What would otherwise show only on a real GPU: contexts, graphs, errors and slow paths."""

import re
import shutil
import subprocess
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import genai_ops
from genai_ops import explain
from genai_ops._backends import LIBRARIES
from genai_ops._libraries import NvidiaLibrary, SimulatedLibrary
from gpu.problems import call, empty
from simulated import A100, B200, BUILD, H100, L40S, last_blocks, only_recording, units_run
from support import BF16, ROOT, check_op, integers, run_python


def warnings_of(backend, action):
    with only_recording(backend), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("device", [H100, A100, L40S])
@pytest.mark.parametrize("m", [1, 512])
def test_a_gpu_with_kernels_of_its_own_is_told_nothing(nvidia, device, m):
    assert not warnings_of(nvidia(device), lambda: call("rowwise", m, 4096, 4096))


def test_a_gpu_without_a_fast_kernel_is_told_once(nvidia, monkeypatch, tmp_path):
    backend = nvidia(B200)
    fresh = shutil.copy(LIBRARIES[backend].path, tmp_path)
    monkeypatch.setitem(LIBRARIES, backend, SimulatedLibrary(Path(fresh), "cpu", device=B200))
    said = [warnings_of(backend, partial(call, "rowwise", m, 4096, 4096)) for m in (1, 1, 512)]
    assert "newer than Hopper" in said[0]
    assert said[1:] == ["", ""]
    for _ in range(2):
        assert "newer than Hopper" in explain("Fp8Linear", (1, 4096, 4096), "sm_100").warnings[0]


@pytest.mark.parametrize("device", [H100, A100])
def test_num_sms_bounds_the_grid(nvidia, device):
    backend, sizes = nvidia(device), torch.tensor([270, 0, 530])
    x, w = integers(800, 32, dtype=BF16), integers(3, 520, 32, dtype=BF16)
    blocks = {}
    for num_sms in (None, 1, 4, 5, 10**6):
        check_op("bf16bf16bf16_grouped_stacked", x, w, sizes, None, num_sms)
        (unit,) = units_run(backend) - {"table", "copies"}
        blocks[num_sms] = last_blocks(backend, unit)
    assert (blocks[1], blocks[4], blocks[10**6]) == (1, 4, blocks[None])
    assert blocks[5] in (4, 5)  # In whole clusters.
    assert blocks[None] > 5


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.filterwarnings("error")
def test_split_k_runs_slices_side_by_side(simulated_as, arch, m):
    backend = simulated_as(arch)
    x, w = (torch.randint(-128, 128, (rows, 1536)).to(torch.int8) for rows in (m, 70))
    for split_k in (2, 3, 6):
        units_run(backend)
        check_op("i8i8bf16", x, w, 0.01, split_k)
        found = explain("i8i8bf16", (m, 70, 1536), arch, split_k=split_k)
        assert (found.split_k, units_run(backend)) == (split_k, {found.kernel})
        assert last_blocks(backend, found.kernel) == found.blocks
    check_op("i8i8bf16", x, w, 0.01, 1000)  # More slices than there are steps.


def test_an_option_that_a_kernel_cannot_follow_is_not_silent(simulated_as):
    backend, x = simulated_as("gfx942"), empty(4, 64, dtype=BF16)
    assert "num_sms is not used" in warnings_of(
        backend,
        lambda: genai_ops.bf16bf16bf16_grouped_stacked(x, x[None], torch.tensor([4]), None, 8),
    )


@pytest.mark.usefixtures("counts_hidden")
def test_each_device_has_a_clamp_flag_that_no_call_allocates(simulator, monkeypatch):
    x, bad = torch.ones(3, 8), torch.tensor([9])
    monkeypatch.setitem(
        LIBRARIES, simulator, SimulatedLibrary(LIBRARIES[simulator].path, "cpu", None, True)
    )
    monkeypatch.setattr(SimulatedLibrary, "place", lambda *_: (1, 0))
    with torch.profiler.profile() as profile:  # A first call, such as a graph might capture.
        genai_ops.silu_mul(x, x, bad)
    assert {each.name for each in profile.events() if "aten" in each.name} == {
        "aten::new_empty",
        "aten::empty",
    }
    assert "memset" not in units_run(simulator)
    for device, was_clamped in ((0, False), (1, True), (1, False)):
        monkeypatch.setattr(SimulatedLibrary, "place", lambda *_, device=device: (device, 0))
        assert genai_ops.counts_were_clamped("cpu") == was_clamped


def test_capture_is_looked_for_on_the_tensors_device(monkeypatch):
    current = [0]

    @contextmanager
    def on(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 1)
    library = NvidiaLibrary(Path(), "cuda")
    assert [library.can_wait(torch.device("cuda", index)) for index in range(3)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("architecture", ["gfx942", "sm_90a"])
def test_an_error_gives_the_runtimes_reason_and_is_not_blamed_on_the_next_call(
    simulated_as, monkeypatch, architecture
):
    library, x = LIBRARIES[simulated_as(architecture)], torch.ones(2, 8)
    monkeypatch.setattr(library, "device", 99)
    with pytest.raises(RuntimeError, match=r"the GPU runtime says: .*there is no such device"):
        genai_ops.silu_mul(x, x)
    monkeypatch.setattr(library, "device", 0)
    check_op("silu_mul", x, x)


def test_a_call_binds_its_own_context_and_makes_no_other(nvidia, tmp_path):
    nvidia(H100)  # Its toolchain has CUDA's headers.
    build = (BUILD / "build.ninja").read_text()
    folders = {
        each for each in re.findall(r"-isystem (\S+)", build) if Path(each, "cuda.h").exists()
    }
    flags = [
        "-std=c++20",
        f"-I{ROOT}",
        *(f"-isystem{each}" for each in folders),
        "-fPIC",
        "-shared",
    ]
    flags += ['-DGENAI_OPS_ARCHITECTURE="CUDA"', "-DGENAI_OPS_WAVE=32", "-DGENAI_OPS_FP8=e4m3fn"]
    flags += ["-D__CUDA_ARCH_LIST__=800"]
    sources = [ROOT / "tests/native/contexts.cpp", "-xc++", ROOT / "gpu_ops/queue.cu"]
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["c++", *flags, *sources, "-Wl,-soname,libcuda.so.1", "-o", library], check=True)
    code = f"""
import ctypes
call = ctypes.CDLL({str(library)!r}).trace_a_call
call.restype = ctypes.c_char_p
for bound, device in ((-1, 1), (-1, 0), (1, 1), (2, 1)):
    print(call(bound, device).decode())
"""
    assert run_python(code).splitlines() == [
        "makes 1, runs on 1, leaves -1",
        "makes 0, runs on 0, leaves -1",
        "runs on 1, leaves 1",
        "makes 1, runs on 1, leaves 2",
    ]
