"""The NVIDIA simulator catches faults, and runs kernels that are known to be right."""

import ctypes
import re
import shutil
import subprocess
from contextlib import nullcontext

import pytest
import torch

import genai_ops
from genai_ops._backends import LIBRARIES, use_kernel
from genai_ops._libraries import SimulatedLibrary
from gpu.problems import check_family
from gpu.rebuilding import changed_copy, commands_for, run_again
from simulated import A100, BUILD, SMALL_H100
from support import BF16, E4M3, ROOT, assert_same, integers

LIBRARY = "cutlass_ops/libcutlass_sim_sm90.so"
ROW = "rowwise_128x128x128_2x1_pingpong_fast"
CAUGHT = (AssertionError, RuntimeError)


@pytest.fixture(autouse=True)
def _is_built(simulated_as):
    simulated_as("sm_90a")


@pytest.fixture
def check_with(monkeypatch):
    """Each block takes several tiles, of more steps than it has stages."""

    def check(library, form="rowwise", device=SMALL_H100, shape=(1000, 760, 1008)):
        monkeypatch.setitem(LIBRARIES, "planted", SimulatedLibrary(library, "cpu", device=device))
        with genai_ops.use_backend("planted"), use_kernel(ROW):
            check_family(form, *shape, stored="contiguous")  # A guard page would end the whole run.

    return check


def relinked(folder, replacements):
    run_again(LIBRARY, replacements | {f"-o {LIBRARY}": f"-o {folder / 'planted.so'}"})
    return folder / "planted.so"


def with_other_ptx(binary, folder, unit, pattern, replacement="", only=slice(None)):
    """A copy in which a unit's matches are replaced, or `only` some of them. PTX is text there."""
    data, text = binary.read_bytes(), (BUILD / f"units/cuda/{unit}.ptx").read_text()
    start, changed = data.index(text.encode()), bytearray(data)
    found = list(re.finditer(pattern, text))[only]
    assert found
    for match in found:
        new = match.expand(replacement).ljust(len(match[0])).encode()
        changed[start + match.start() : start + match.end()] = new
    assert len(changed) == len(data)
    shutil.copy(binary, copy := folder / binary.name)
    copy.write_bytes(changed)
    return copy


OPERANDS = "work.whole.operands = first.whole"
SWAP = "std::swap(work.whole.operands.x_scale, work.whole.operands.w_scale)"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {OPERANDS: f"{OPERANDS}, {SWAP}"},
        {"map(whole.w, ": "map({whole.w.data, whole.w.row_bytes - 16}, "},
    ],
    ids=["none", "swapped scales", "a wrong stride"],
)
def test_a_fault_in_the_arguments(check_with, tmp_path, changes):
    source = ROOT / "cutlass_ops/hopper/gemm.cpp"
    original = "cutlass_ops/CMakeFiles/cutlass_host.dir/hopper/gemm.cpp.o"
    planted = changed_copy(source, tmp_path, changes)
    run_again(original, {str(source): planted, original: tmp_path / "planted.o"})
    library = relinked(tmp_path, {original: tmp_path / "planted.o"})
    with pytest.raises(AssertionError, match="not equal") if changes else nullcontext():
        check_with(library, shape=(136, 136, 400))


def test_a_wrong_swizzle_in_a_tensor_map(check_with, tmp_path):
    source, stem = ROOT / "cutlass_ops/device.cu", "units/cuda/device"
    planted = changed_copy(source, tmp_path, {"SWIZZLE_128B": "SWIZZLE_NONE"})
    run_again(f"{stem}.o", {str(source): planted, str(BUILD / stem): tmp_path / "planted"})
    library = relinked(tmp_path, {f"{stem}.o": tmp_path / "planted.o"})
    with pytest.raises(AssertionError, match="not equal"):
        check_with(library, shape=(136, 136, 400))


def test_a_wrong_swizzle_in_a_products_descriptor(check_with, tmp_path):
    # What the descriptors share: the swizzle, 1024 bytes to the next 8 rows, and 16 along K.
    by_128, by_64 = (mode << 62 | 64 << 32 | 1 << 16 for mode in (1, 2))
    library = with_other_ptx(BUILD / LIBRARY, tmp_path, ROW, f"{by_128};", f"{by_64};")
    with pytest.raises(AssertionError, match="not equal"):
        check_with(library, shape=(136, 136, 400))


# In the order of the code. The loop's own look at a barrier, before each of its waits, stays.
WAITS = {
    "a free stage": slice(1),
    "the warpgroup's turn": slice(1, 2),
    "a tile's first loads": slice(2, 3),
    "its later loads": slice(3, 4),
    "the cluster's last use of each stage": slice(4, None),
}


@pytest.mark.parametrize("what", WAITS)
def test_a_missing_barrier_wait(check_with, tmp_path, what):
    wait = r"mbarrier\.try_wait\S+ (\w+),[^;]+;(?=\s*@\w+ bra)"
    library = with_other_ptx(BUILD / LIBRARY, tmp_path, ROW, wait, r"mov.pred \1, 1;", WAITS[what])
    with pytest.raises(CAUGHT, match=r"not equal|in the simulator"):
        check_with(library)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (r"wgmma\.wait_group\.sync\.aligned 0;", "sums of a product that has not been waited for"),
        (r"wgmma\.wait_group\.sync\.aligned 1;", "overwritten before its product was waited for"),
        (r"cp\.async\.bulk\.wait_group\.read 1;", "not equal"),
        (r"cp\.async\.bulk\.wait_group\.read 0;", "ends before TMA has read its results"),
        (r"fence\.proxy\.async[^;]*;", r"without a fence\.proxy\.async"),
        (r"fence\.proxy\.tensormap[^;]*;", r"without a fence\.proxy\.tensormap"),
        (r"barrier\.cluster\.wait[^;]*;", "has not been initialised"),
        (r"griddepcontrol\.wait;", "before waiting for the kernel ahead of it"),
    ],
    ids=lambda value: value.replace("\\", "")[:32],
)
def test_another_missing_wait_or_fence(check_with, tmp_path, instruction, message):
    library = with_other_ptx(BUILD / LIBRARY, tmp_path, ROW, instruction)
    with pytest.raises(CAUGHT, match=message):
        check_with(library, "rowwise_grouped", shape=(300, 392, 1008))


@pytest.mark.parametrize("unit", ["decode", "pipelined"])
@pytest.mark.parametrize(
    "instruction",
    [r"cp\.async\.wait_group \d;", r"(?<=wait_group \d;)\s+//.*\s+bar\.sync\s+0;"],
    ids=["for the copies", "for the other warps"],
)
def test_a_missing_wait_in_a_portable_kernel(check_with, tmp_path, unit, instruction):
    library = with_other_ptx(BUILD / LIBRARY, tmp_path, unit, instruction)
    shape = (9, 64, 4096) if unit == "decode" else (250, 4096, 512)
    with pytest.raises(AssertionError, match="not equal"):
        check_with(library, device=A100, shape=shape)


def test_an_unknown_instruction_fails_the_build(tmp_path):
    checker = BUILD / "cutlass_ops/ptx_check"
    assert f"{checker} && " in commands_for(LIBRARY, only_the_last=False)
    for known, unknown in (("stmatrix.sync", "movmatrx.sync"), ("mul.rn.f32", "mul.rz.f32")):
        copy = with_other_ptx(checker, tmp_path, ROW, re.escape(known), unknown, only=slice(1))
        done = subprocess.run([copy], capture_output=True, text=True)
        assert done.returncode == 1
        assert re.match(f"{ROW}: error: the instruction {unknown}\\S* has no model", done.stderr)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_whole_stock_kernels(tmp_path):
    stem = f"units/cuda/{ROW}"
    (source,) = re.findall(r" -c (\S+\.cu) ", commands_for(f"{stem}.o"))
    # It calls the stand-in driver by name.
    stock = f"{ROOT / 'tests/native/stock.cu'} -DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL"
    run_again(f"{stem}.o", {source: stock, str(BUILD / stem): tmp_path / "stock"})
    text = "cutlass_ops/CMakeFiles/ptx_machine.dir/embedded_ptx.cpp.o"
    embedded = BUILD / "cutlass_ops/embedded_ptx.cpp"
    changed = changed_copy(embedded, tmp_path, {f"{BUILD / stem}.ptx": f"{tmp_path}/stock.ptx"})
    run_again(text, {str(embedded): changed, text: tmp_path / "text.o"})
    objects = f"{tmp_path / 'text.o'} {tmp_path / 'stock.o'}"
    library = ctypes.CDLL(str(relinked(tmp_path, {text: objects})))

    for name, dtype in (("hopper", E4M3), ("ampere", BF16), ("ada", E4M3)):
        x, w = integers(700, 656, dtype=dtype), integers(264, 656, dtype=dtype)
        y, kernel = torch.zeros(700, 264, dtype=BF16), getattr(library, f"genai_ops_stock_{name}")
        kernel.restype = ctypes.c_char_p
        assert not kernel(*(ctypes.c_void_p(each.data_ptr()) for each in (x, w, y)), 700, 264, 656)
        assert_same(y, (x.float() @ w.float().T).to(BF16))
