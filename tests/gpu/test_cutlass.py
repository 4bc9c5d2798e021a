"""The CUTLASS back end: its kernels in the simulator, its choice among them, and their code."""

import ctypes
import dataclasses
import re
from functools import partial
from itertools import product
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import genai_ops
from genai_ops import _libraries, explain
from genai_ops._backends import LIBRARIES, use_kernel
from genai_ops._libraries import NvidiaLibrary, SimulatedLibrary
from genai_ops.cli import main
from genai_ops.nn import QuantizedLinear
from gpu.problems import (
    HOPPER_ROWS,
    LAYERS_OF_8_BITS,
    MIXED_FAMILIES,
    TILES,
    call,
    check_family,
    cutlass_tiles,
    empty,
    forms_of,
    larger_than_the_device,
    row_id,
)
from simulated import (
    A100,
    B200,
    BUILD,
    H100,
    L40S,
    SMALL_H100,
    last_blocks,
    only_recording,
    take_launches,
    units_run,
)
from support import (
    BF16,
    E4M3,
    FLOATS,
    assert_same,
    check_op,
    integers,
    powers_of_two,
    rowwise_operands,
    scales,
)
from tools import nvidia_kernels, tile_estimates
from tools.tables import CUTLASS_FAMILIES

ROWS = cutlass_tiles()
HELPERS = {"table", "copies", "widen"}
SMALL_UNITS = 16
every_instance = pytest.mark.parametrize(("architecture", "row"), HOPPER_ROWS, ids=row_id)


@pytest.fixture
def hopper(nvidia):
    return nvidia(H100)


@every_instance
def test_each_instance_on_more_tiles_than_the_device_takes(nvidia, architecture, row):
    """Every block takes two tiles or three, so that its stages wrap around and its turns change."""
    backend = nvidia(SMALL_H100)
    m, n, _ = larger_than_the_device(row, SMALL_UNITS)
    for form in forms_of(row):
        with use_kernel(row.name):
            check_family(form, m, n, 5 * max(row.tile[2], 128) - 16)
        assert units_run(backend) - HELPERS == {row.name}
        assert last_blocks(backend, row.name) == SMALL_UNITS


@every_instance
def test_each_instance_on_odd_sizes_and_one_step(hopper, architecture, row):
    m, n, k = row.tile
    # A K of one block of scales makes a rowwise problem.
    for shape in ((m + 5, n + 27, 3 * k - 13), (7, 8, 129 if row.family == "blockwise" else 16)):
        with use_kernel(row.name):
            check_family(row.family, *shape)
        assert row.name in units_run(hopper)


@every_instance
def test_each_instance_with_k_in_slices(nvidia, architecture, row):
    """The last slice is shorter, and there are more slices of tiles than multiprocessors."""
    backend, (m, n, k) = nvidia(SMALL_H100), row.tile
    with use_kernel(f"{row.name}_split3"):
        check_family(row.family, m + 5, 2 * n + 8, 7 * k - 16)
    assert units_run(backend) - HELPERS == {row.name}


@pytest.mark.parametrize("kernel", ["portable_16x32_split5", f"{ROWS[0].name}_split5"])
@pytest.mark.parametrize("stale", [0, 0xFF, None], ids=["zeros", "ones", "its own"])
def test_slices_add_up_alike_in_any_order_and_from_any_workspace(
    hopper, monkeypatch, kernel, stale
):
    """Random sums show a change of order. The workspace is never cleared."""
    layer, x = QuantizedLinear.from_float(nn.Linear(2560, 72), "rowwise"), torch.randn(9, 2560)
    real, workspace = torch.Tensor.new_empty, torch.zeros(1 << 20, dtype=torch.int8)
    sizes = []

    def new_empty(tensor, *shape, dtype):
        if dtype != torch.int8:
            return real(tensor, *shape, dtype=dtype)
        sizes.append(shape)
        return workspace if stale is None else workspace.view(torch.uint8).fill_(stale).view(dtype)

    with use_kernel(kernel.removesuffix("_split5")):
        whole = layer(x)
    backwards = ctypes.CDLL(str(LIBRARIES[hopper].path)).genai_ops_sim_run_backwards
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    with use_kernel(kernel):
        first = layer(x)
        backwards(True)
        try:
            assert_same(layer(x), first)
        finally:
            backwards(False)
    assert len(sizes) == 2
    torch.testing.assert_close(first, whole)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", CUTLASS_FAMILIES)
def test_llamas_shapes_reach_every_row_and_copy_nothing(hopper, family):
    sizes = [(768, 4096), (1280, 8192), (6144, 4096), (8192, 8192), (57344, 8192)]
    with only_recording(hopper):
        for m, (n, k) in product((1, 16, 32, 64, 128, 384, 768, 1024, 8192), sizes):
            for is_fast in (True, False):
                call(family, m, n, k, use_fast_accum=is_fast)
        assert "copies" not in (units := units_run(hopper))
        for m in (2, 128) if family in ("rowwise", "bf16") else ():
            call(f"{family}_grouped", m, 3072, 4096, g=32)
    decoding = {"decode"} if family in ("weight_only", "bf16", "int8") else set()
    decoding |= {"mixed_skinny"} if family in MIXED_FAMILIES else set()
    own = {row.name for row in ROWS if row.family == family}
    assert (units | units_run(hopper)) - HELPERS == own | decoding


def test_our_picks_are_near_the_best_by_nvidias_estimate(hopper):
    nvidias = tile_estimates.Model()
    for model in tile_estimates.MODELS:
        for shards in tile_estimates.SHARDS:
            shapes = tile_estimates.shapes_of(model, shards)
            ratios = [nvidias.estimate(shape).ratio for shape in shapes]
            assert geometric_mean(ratios) <= 1.08
            assert max(ratios) <= 1.3


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_89"])
@pytest.mark.parametrize("op", ["f8f8bf16_rowwise", "f8f8bf16_groupwise", "bf16f8bf16_rowwise"])
def test_a_narrow_weight_is_spread_over_the_devices_own_units(hopper, arch, op):
    blocks = {n: explain(op, (8, 512, 16384), arch, units=n).blocks for n in (16, 114)}
    assert 8 <= blocks[16] < blocks[114]
    assert blocks[114] >= 32


@pytest.mark.parametrize("m", [1, 64, 200, 8192])
def test_a_kernel_sums_fast_only_if_it_may(hopper, m):
    fast = {row.name for row in ROWS if row.fast_accum}
    for allowed in (True, False):
        with only_recording(hopper), use_kernel(min(fast)):
            call("rowwise", m, 1024, 1024, use_fast_accum=allowed)
        assert bool(fast & units_run(hopper)) == allowed
    on_ada = explain("f8f8bf16_rowwise", (m, 8192, 8192), "sm_89", use_fast_accum=False)
    assert on_ada.tile[0] < 128


def test_large_groups_sum_fast(hopper):
    found = explain("f8f8bf16_rowwise_grouped_stacked", (8192, 4096, 4096), "sm_90a")
    assert found.kernel.endswith("_fast")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_89"])
@pytest.mark.parametrize(("op", "recipe"), LAYERS_OF_8_BITS.items())
def test_a_layer_is_a_quantizer_and_one_gemm(hopper, arch, recipe, op):
    most = {"tensorwise": 3, "weight-only": 1}.get(recipe, 2)
    for m, n, k in ((1, 1280, 8192), (16, 4096, 4096), (512, 50257, 768), (4096, 8192, 8192)):
        for dtype in FLOATS:
            for bias in (None, *(torch.empty(n, dtype=each) for each in FLOATS)):
                found = explain(
                    op, (m, n, k), arch, input=torch.empty(m, k, dtype=dtype), bias=bias
                )
                assert found.launches <= most
                assert (found.copies, found.warnings) == (0, ())


@pytest.mark.parametrize("device", [H100, A100])
@pytest.mark.parametrize("m", [5, 70])
def test_a_bias_of_any_type_and_an_odd_n_take_no_copy(nvidia, device, m):
    backend, operands = nvidia(device), rowwise_operands(m, 43, 64)
    for dtype in FLOATS:
        check_op("f8f8bf16_rowwise", *operands, torch.randn(43).to(dtype), stored=["guarded"])
    assert "copies" not in units_run(backend)


def test_a_slower_kernel_is_not_silent(hopper):
    blocks = torch.ones(1, 16), torch.ones(16, 16)
    with only_recording(hopper), pytest.warns(UserWarning, match="slower kernel.*multiples of 128"):
        genai_ops.f8f8bf16_blockwise(empty(64, 1024), empty(1024, 1024), *blocks, 64, 64, 64)
    assert units_run(hopper) <= {"decode", "pipelined"}


def test_more_groups_than_a_warp_or_one_launch_takes(nvidia):
    nvidia(SMALL_H100)
    sizes = torch.randint(0, 3, (150,))
    sizes[40:110] = 0
    x, w = integers(int(sizes.sum()) + 2, 16, dtype=BF16), integers(150, 8, 16, dtype=BF16)
    check_op("bf16bf16bf16_grouped_stacked", x, w, sizes)
    check_op("bf16bf16bf16_grouped", list(x[:-2].split(sizes.tolist())), list(w))


def test_groups_that_tma_can_store_among_others(nvidia):
    """One block then uses its buffers both ways."""
    backend, widths = nvidia(SMALL_H100), [64, 67, 136, 3] * 12
    xs = [integers(70, 32, dtype=BF16) for _ in widths]
    check_op("bf16bf16bf16_grouped", xs, [integers(n, 32, dtype=BF16) for n in widths])
    assert units_run(backend) <= {"table", *(row.name for row in ROWS)}


PORTABLE = {"16x32": "decode", "64x128": "pipelined", "128x128": "pipelined"}
every_portable_kernel = pytest.mark.parametrize(
    ("device", "tile"), list(product([A100, L40S, SMALL_H100], PORTABLE))
)


@every_portable_kernel
@pytest.mark.parametrize(
    "family", [*(f for f in CUTLASS_FAMILIES if f not in MIXED_FAMILIES), "f32"]
)
def test_each_portable_kernel(nvidia, device, tile, family):
    """Its stages wrap around, and then K is split with a shorter last slice."""
    backend, (m, n) = nvidia(device), map(int, tile.split("x"))
    k = 7 * (256 if tile == "16x32" else 64) - 16
    for slices in (1, 3):
        with use_kernel(f"portable_{tile}_split{slices}"):
            check_family(family, m + 5, 2 * n + 11, k)
        assert units_run(backend) - HELPERS <= set(PORTABLE.values())
        if family not in ("blockwise", "f32"):  # The largest tile cannot take block scales.
            assert last_blocks(backend, PORTABLE[tile]) == 2 * 3 * slices


@every_portable_kernel
def test_each_portable_kernel_on_other_types(nvidia, device, tile):
    nvidia(device)
    x, w, bias = integers(70, 300, dtype=torch.float16), integers(133, 300), torch.randn(133)
    blocks = powers_of_two(70, 3), powers_of_two(2, 3)
    with use_kernel(f"portable_{tile}"):
        check_op("f8f8bf16_blockwise", x.to(torch.float8_e5m2), w, *blocks, 1, 128, 128)
        for dtype in (torch.float16, torch.float32):
            layer = QuantizedLinear(300, 133, recipe="weight-only")
            state = {"weight": w, "weight_scale": torch.ones(133, 1), "bias": bias}
            layer.load_state_dict(state)
            assert_same(layer(x.to(dtype)), (x.float() @ w.float().T + bias).to(dtype))


@pytest.mark.parametrize("device", [A100, L40S])
@pytest.mark.parametrize("m", [2, 200])
def test_the_portable_kernels_read_every_code(nvidia, device, m):
    nvidia(device)
    codes, ones = torch.arange(256, dtype=torch.uint8).view(E4M3), torch.ones(m, 16)
    w = torch.zeros(256, 16, dtype=torch.uint8).view(E4M3)
    w[:, 5] = codes
    check_op("bf16f8bf16_rowwise", ones.to(BF16), w, torch.ones(256))
    check_op("f8f8bf16_rowwise", ones.to(E4M3), w, torch.ones(m), torch.ones(256))
    check_op("f8f8bf16_rowwise", w, ones.to(E4M3), torch.ones(256), torch.ones(m))


@pytest.mark.filterwarnings("ignore:.*newer than Hopper")
def test_a_newer_gpu_runs_older_code_and_does_not_start_it_early(nvidia):
    nvidia(B200)
    for family in CUTLASS_FAMILIES:
        check_family(family, 21, 37, 1100)


@pytest.mark.parametrize(("device", "units"), [(H100, {"table", "rowwise"}), (A100, {"decode"})])
def test_kernels_run_on_the_calls_stream(hopper, monkeypatch, device, units):
    monkeypatch.setattr(SimulatedLibrary, "place", lambda *_: (device, 70))
    x, w, *_ = rowwise_operands(10, 16, 32)
    genai_ops.f8f8bf16_rowwise_batched(x[None], w[None], scales(10), scales(16))
    launches = {(unit.split("_")[0], *rest) for unit, *rest in take_launches(hopper)}
    assert launches == {(unit, device, 70) for unit in units}


@pytest.mark.exhaustive
@pytest.mark.slow  # `make kernels` makes the same check, and this one shows that it can fail.
def test_the_machine_code(hopper):
    usages, problems = (
        nvidia_kernels.linked_usage(BUILD),
        partial(nvidia_kernels.problems, tiles=TILES),
    )
    assert list(problems(usages)) == []
    assert {u.architecture for u in usages if u.unit == "decode"} == {"sm_80", "sm_89", "sm_90a"}
    first = next(usage for usage in usages if usage.unit == ROWS[0].name)
    others = [usage for usage in usages if usage is not first]
    assert list(problems(others)) == [f"{first.unit} is not in the library"]
    for change in (
        {"wgmma": 0},
        {"tma_loads": 0},
        {"stack": 8},
        {"registers": 160},
        {"wgmma_waits": first.wgmma},
    ):
        (problem,) = problems([*others, dataclasses.replace(first, **change)])
        assert problem.startswith(first.unit)
    ada = next(u for u in usages if (u.unit, u.architecture) == ("decode", "sm_89"))
    for change in ({"registers": 97}, {"fp8_mma": 0}, {"async_copies": 0}):
        (problem,) = problems([*usages, dataclasses.replace(ada, **change)])
        assert problem.startswith("decode")


@pytest.mark.skipif(bool(torch.version.cuda), reason="this is a CUDA torch")
def test_info_without_a_driver(hopper, capsys, monkeypatch):
    assert main(["info"]) == 0
    assert re.search(
        "back end cutlass unavailable: torch .* not built for CUDA", capsys.readouterr().out
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    reason = NvidiaLibrary(
        LIBRARIES["cutlass"].path, "cuda"
    ).loaded  # The real library's own words.
    assert re.match("the GPU runtime says: .*It needs a GPU, and a driver as new as nvcc", reason)


@pytest.mark.parametrize(
    ("built", "served"),
    [
        ("sm_80;sm_90a;compute_80", ["80", "86", "89", "90", "120"]),
        ("sm_80", ["80", "86", "89"]),
        ("sm_90a", ["90"]),
    ],
)
def test_which_gpus_a_build_serves(monkeypatch, built, served):
    gpus = ["75", "80", "86", "89", "90", "120"]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: divmod(int(gpus[i]), 10))
    monkeypatch.setattr(_libraries, "build_record", lambda: {"cutlass": {"architectures": built}})
    monkeypatch.setattr(_libraries, "_open", lambda _: SimpleNamespace())
    monkeypatch.setattr(NvidiaLibrary, "_with_tuning", lambda _, backend, __: backend)
    library = NvidiaLibrary(LIBRARIES["cpu"].path, "cuda")
    for index, gpu in enumerate(gpus):
        found = library.on(torch.device("cuda", index))
        assert gpu in served or f"the GPU is an sm_{gpu}, and it has kernels only for" in found
        assert isinstance(found, str) != (gpu in served)
