"""What would otherwise show only on a real GPU: contexts, graphs, errors and slow paths."""

import ctypes
import re
import subprocess
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import genai_ops
from genai_ops._backends import LIBRARIES
from genai_ops._libraries import NvidiaLibrary, SimulatedLibrary
from gpu.problems import call, cutlass_tiles, empty
from simulated import BUILD, only_recording, units_run
from support import BF16, ROOT, check_op, integers, run_python

H100, A100, B200 = range(3)


@pytest.fixture
def nvidia(simulated_as, monkeypatch):
    def switch(device):
        monkeypatch.setattr(SimulatedLibrary, "place", lambda *_: (device, 0))
        return simulated_as("sm_90a")

    return switch


def last_blocks(backend, unit):
    return ctypes.CDLL(str(LIBRARIES[backend].path)).genai_ops_sim_last_blocks(unit.encode())


def warnings_of(backend, action):
    with only_recording(backend), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("device", "m", "reason"),
    [
        (H100, 1, ""),
        (H100, 512, ""),
        (A100, 1, ""),
        (A100, 512, "only Hopper has a fast one"),
        (B200, 1, "newer than Hopper"),
        (B200, 512, "newer than Hopper"),
    ],
)
def test_a_gpu_without_a_fast_kernel_is_told(nvidia, device, m, reason):
    said = warnings_of(nvidia(device), lambda: call("rowwise", m, 4096, 4096))
    assert (reason in said, bool(said)) == (True, bool(reason))


@pytest.mark.parametrize("device", [H100, A100])
def test_num_sms_bounds_the_grid(nvidia, device):
    backend, sizes = nvidia(device), torch.tensor([70, 0, 130])
    (row,) = (row.name for row in cutlass_tiles() if row.family == "bf16_grouped")
    x, w = integers(200, 32, dtype=BF16), integers(3, 520, 32, dtype=BF16)
    blocks = {}
    for num_sms in (None, 1, 4, 10**6):
        check_op("bf16bf16bf16_grouped_stacked", x, w, sizes, None, num_sms)
        blocks[num_sms] = last_blocks(backend, row if device == H100 else "portable")
    assert (blocks[1], blocks[4], blocks[10**6]) == (1, 4, blocks[None])
    assert blocks[None] > 4


def int8_gemm(m, split_k):
    x, w = empty(m, 1024, dtype=torch.int8), empty(64, 1024, dtype=torch.int8)
    return lambda: genai_ops.i8i8bf16(x, w, 1.0, split_k)


def test_split_k_runs_slices_side_by_side(nvidia, monkeypatch):
    backend, real, sizes = nvidia(H100), torch.Tensor.new_empty, []

    def new_empty(*args, **kwargs):
        sizes.append((tensor := real(*args, **kwargs)).shape)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    assert not warnings_of(backend, int8_gemm(3, 4))
    assert sizes == [(3, 64), (4 * 3 * 64 * 4,)]  # The result, and four slices of int32 sums.


def test_an_option_that_a_kernel_cannot_follow_is_not_silent(nvidia, simulated_as):
    assert "split_k is not used" in warnings_of(nvidia(H100), int8_gemm(512, 4))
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


def test_cutlass_leaves_cudas_error_to_be_reported(nvidia):
    nvidia(H100)
    for row in cutlass_tiles():
        symbols = subprocess.check_output(
            ["nm", "-uC", BUILD / f"units/cuda/{row.name}.o"], text=True
        )
        assert "cudaGetLastError" not in symbols
        assert ("cudaPeekAtLastError" in symbols, "fail_launch" in symbols) == (True, True)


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
