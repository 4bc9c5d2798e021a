"""Finding AMD GPUs, and sending a call to its tensors' device and stream, without having one."""

import ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import genai_ops
from c_interface import Context, Failure
from genai_ops import _libraries
from genai_ops._backends import LIBRARIES
from genai_ops._libraries import AmdLibrary
from genai_ops.cli import main
from samples import OPS, sample
from simulated import A100, T4, take_launches
from support import ROOT, integers, rowwise_operands, run_python


@pytest.fixture
def rocm_torch(monkeypatch):
    """Makes torch report these GPUs, and a current stream of 70 more than each one's number."""

    def pretend(*architectures):
        monkeypatch.setattr(torch.version, "hip", "6.3")
        for name, function in {
            "device_count": lambda: len(architectures),
            "get_device_properties": lambda i: SimpleNamespace(
                name="GPU", gcnArchName=architectures[i]
            ),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: 70 + i, raising=False)

    return pretend


class OnSecondGpu(AmdLibrary):
    """Takes CPU tensors for those of cuda:1."""

    def on(self, _):
        return super().on(torch.device("cuda", 1))

    def place(self, _):
        return super().place(torch.device("cuda", 1))

    def can_wait(self, _):
        return True


def test_a_call_runs_on_its_tensors_device_and_current_stream(simulator, rocm_torch, monkeypatch):
    rocm_torch("gfx90a", simulator.rpartition("-")[2] + ":sramecc+:xnack-")
    library = OnSecondGpu(LIBRARIES[simulator].path.with_name("libck_sim_{}.so"), "cpu")
    monkeypatch.setitem(LIBRARIES, "ck", library)
    arguments = {op: sample(op) for op in OPS if op != "preshuffle_i4"}  # Torch does its work.
    with genai_ops.use_backend("ck"):
        for op in arguments:
            take_launches(simulator)
            getattr(genai_ops, op)(**arguments[op])
            assert {launch[1:] for launch in take_launches(simulator)} == {(1, 71)}
    current = ctypes.CDLL(str(LIBRARIES[simulator].path)).genai_ops_sim_current_device
    assert current() == 0


@pytest.mark.parametrize(
    ("architectures", "reason"),
    [
        ((), "torch finds no AMD GPU"),
        (("gfx90a:xnack-",), "the GPU is a gfx90a, and it has kernels only for"),
        (("gfx950",), "its library for gfx950 is not installed"),
    ],
)
def test_why_a_gpu_has_no_back_end(rocm_torch, tmp_path, architectures, reason):
    rocm_torch(*architectures)
    assert reason in AmdLibrary(tmp_path / "libck_ops_{}.so", "cuda").loaded


def test_a_runtime_too_old_for_our_code_objects(rocm_torch, monkeypatch):
    rocm_torch("gfx942")
    monkeypatch.setattr(torch.version, "hip", "6.2.41134-65d174c3e")
    assert "need 6.3 or later" in AmdLibrary(LIBRARIES["ck"].path, "cuda").loaded


@pytest.mark.skipif(bool(torch.version.hip), reason="this is a ROCm torch")
def test_info_without_rocm(capsys, monkeypatch):
    assert main(["info"]) == 0
    assert "back end ck     unavailable: torch " in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="is not built for ROCm"), genai_ops.use_backend("ck"):
        pass
    monkeypatch.setattr(_libraries, "build_record", lambda: {"ck": {"missing": "of the moon"}})
    assert "not installed, since of the moon" in AmdLibrary(LIBRARIES["ck"].path, "cuda").loaded


NO_DEVICE = "the GPU runtime says: no ROCm-capable device is detected"


def test_the_real_library_loads_on_the_real_runtime(simulator):
    """It names no runtime, so this is what shows that each of its symbols is there."""
    runtime = ROOT / ".toolchains/rocm/lib/libamdhip64.so"
    if torch.version.hip or (not runtime.exists() and shutil.which("hipconfig")):
        pytest.skip("an installed ROCm built it")
    code = f"""
import ctypes, types
ctypes.CDLL({str(runtime)!r})  # Before torch, since it needs its own, newer libstdc++.
import torch
from genai_ops._backends import LIBRARIES
torch.version.hip, torch.cuda.device_count = "6.3", lambda: 1
torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(gcnArchName="{simulator[-6:]}")
print(LIBRARIES["ck"].loaded)
"""
    assert run_python(code) == f"{NO_DEVICE}\n"


def test_c_finds_the_runtime_that_its_program_has_loaded(simulated_as):
    simulated_as("gfx942")
    runtime = ROOT / ".toolchains/rocm/lib/libamdhip64.so"
    if torch.version.hip or (not runtime.exists() and shutil.which("hipconfig")):
        pytest.skip("an installed ROCm built it")
    code = f"""
import ctypes
ctypes.CDLL({str(runtime)!r})
import c_interface
try:
    c_interface.Context("ck")
except c_interface.Failure as error:
    print(error)
"""
    assert run_python(code).endswith(f"the ck back end is unavailable: {NO_DEVICE}\n")


TWO_GPUS = """
#include <hip/hip_runtime_api.h>
#include <cstring>
hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* p, int device) {
  *p = {};
  strcpy(p->name, device ? "AMD Instinct MI355X" : "AMD Instinct MI300X");
  strcpy(p->gcnArchName, device ? "gfx950:sramecc+:xnack-" : "gfx942:sramecc+:xnack-");
  return p->multiProcessorCount = device ? 256 : 304, hipSuccess;
}
"""


def test_info_lists_devices_through_hip_python(simulated_as, tmp_path):
    simulated_as("gfx942")  # Its toolchain has the headers.
    headers = [f"-I{path}" for path in (*ROOT.glob(".toolchains/*/include"), "/opt/rocm/include")]
    command = ["c++", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", *headers, "-xc++", "-"]
    subprocess.run(
        [*command, "-o", tmp_path / "libamdhip64.so"], input=TWO_GPUS.encode(), check=True
    )
    code = "from genai_ops.cli import main; main(['info'])"
    assert run_python(code, LD_LIBRARY_PATH=str(tmp_path)).splitlines()[-2:] == [
        "AMD device 0    AMD Instinct MI300X, gfx942, 304 compute units",
        "AMD device 1    AMD Instinct MI355X, gfx950, 256 compute units",
    ]


def test_info_without_hip_python(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "hip", None)
    assert main(["info"]) == 0
    assert "pip install hip-python" in capsys.readouterr().out


def test_running_out_of_workspace_is_torchs_error(simulator, monkeypatch):
    real, operands = torch.Tensor.new_empty, rowwise_operands(3, 5, 7)

    def new_empty(tensor, *sizes, dtype):
        if dtype == torch.int8:
            raise torch.OutOfMemoryError("no room")
        return real(tensor, *sizes, dtype=dtype)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        genai_ops.f8f8bf16_rowwise(*operands)


def test_c_refuses_a_gpu_that_is_older_than_its_kernels(nvidia):
    with pytest.raises(Failure, match=r"UNAVAILABLE .*the GPU is an sm_75, which is older"):
        Context(nvidia(T4))


def test_c_launches_on_the_callers_stream_and_device(nvidia):
    context = Context(backend := nvidia(A100))
    weight = context.pack("rowwise", integers(8, 32), torch.ones(8))
    take_launches(backend)
    context.gemm(x=torch.ones(2, 32), weight=weight, y=torch.empty(2, 8), launch={"stream": 64})
    assert {launch[1:] for launch in take_launches(backend)} == {(A100, 64)}
