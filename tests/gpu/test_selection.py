"""Which kernel a problem goes to on AMD, in how many slices of K, and in how many launches."""

from itertools import product

import pytest
import torch

import genai_ops
from genai_ops import explain
from genai_ops.runtime.backends import use_kernel
from gpu.problems import LAYERS_OF_8_BITS, architecture_of, ck_tiles, needs_every_tile
from simulated import BUILD, units_run
from support import BF16, assert_same, check_op, integers, rowwise_operands, scales
from tools import tile_choices

OPS = {
    "rowwise": "f8f8bf16_rowwise",
    "preshuffled": "f8f8bf16_rowwise_preshuffle",
    "blockwise": "f8f8bf16_groupwise",
    "weight_only": "bf16f8bf16_rowwise",
    "bf16": "bf16bf16bf16",
    "int8": "i8i8bf16",
}


@pytest.fixture
def arch(simulator):
    return architecture_of(simulator)


@needs_every_tile
@pytest.mark.parametrize("family", OPS)
def test_every_row_wins_somewhere_and_copies_nothing(arch, family):
    rows = 2 ** torch.arange(3, 15)
    shapes = product(
        (*rows.tolist(), 48, 3072), (512, 1280, 4608, 5120, 7168, 16384), (256, 640, 1280, 8192)
    )
    found = [
        explain(OPS[family], shape, arch, units=units)
        for shape in shapes
        for units in ((304, 80) if arch == "gfx942" else (256,))
    ]
    assert {(each.copies, each.warnings) for each in found} == {(0, ())}
    assert {each.kernel for each in found} == {r.name for r in ck_tiles(arch) if r.family == family}


@needs_every_tile
def test_the_selector_meets_aiters_winners(arch):
    cases = tile_choices.cases_of(tile_choices.pinned_tables())
    cases = [case for case in cases if case.problem.architecture == arch]
    area, _, blocks, fill, _ = (
        sum(map(value, chosen := [*filter(counts, cases)])) / len(chosen)
        for counts, value in tile_choices.MEASURES.values()
    )
    assert (area >= 0.90, blocks >= 0.95, fill >= 0.92) == (True, True, True)
    assert "| GEMM kernels that spill | 0 of " in tile_choices.table_of(cases, BUILD)


@needs_every_tile
@pytest.mark.parametrize(
    "op", ["f8f8bf16_rowwise", "f8f8bf16_rowwise_preshuffle", "f8f8bf16_groupwise"]
)
def test_a_shallow_k_still_takes_a_large_tile(arch, op):
    assert explain(op, (8192, 8192, 256), arch).tile[0] >= 64


@needs_every_tile
@pytest.mark.parametrize("shape", [(8192, 50257, 768), (8192, 8192, 960)], ids=str)
def test_so_do_an_odd_n_and_a_ragged_k(arch, shape):
    found = explain("f8f8bf16_rowwise", shape, arch)
    assert (found.tile[0] >= 128, found.launches) == (True, 1)


def test_a_smaller_device_takes_a_larger_tile(arch):
    tiles = [explain("f8f8bf16_rowwise", (512, 512, 4096), arch, units=n).tile for n in (None, 4)]
    assert tiles[0][0] <= 32 < tiles[1][0]


def test_k_is_split_only_where_units_would_idle(arch):
    few = explain("f8f8bf16_groupwise", (16, 512, 7168), arch)
    assert few.split_k > 1
    assert few.steps == (few.kernel, "reduce split K")
    assert few.blocks == few.split_k * 512 // few.tile[1]
    for shape, units in [((16, 512, 7168), 8), ((16, 512, 512), None), ((16, 16384, 7168), None)]:
        assert explain("f8f8bf16_groupwise", shape, arch, units=units).split_k == 1


@pytest.mark.parametrize("m", [2, 40, 4096])
@pytest.mark.parametrize(
    ("k", "asked", "slices"), [(4096, 2, 2), (1008, 3, 3), (256, 4, 4), (32, 9, 2)]
)
def test_split_k_is_honoured(arch, m, k, asked, slices):
    found = explain("i8i8bf16", (m, 64, k), arch, split_k=asked)
    assert (found.split_k, found.warnings, found.launches) == (slices, (), 2)


def test_slices_are_added_in_their_order(simulator, arch):
    """In any other order, fp32 would keep the 1."""
    row = next(row for row in ck_tiles(arch) if row.family == "bf16")
    depth, x = 2 * row.tile[2], torch.ones(5, 6 * row.tile[2], dtype=BF16)
    w = torch.zeros(1, 3 * depth, dtype=BF16)
    w[0, ::depth] = torch.tensor([2.0**30, 1, -(2.0**30)], dtype=BF16)
    for kernel in (row.name, "skinny"):
        with use_kernel(f"{kernel}_split3"):
            assert_same(genai_ops.bf16bf16bf16(x, w), torch.zeros(5, 1, dtype=BF16))
            assert "reduce" in units_run(simulator)
            reordered = w.roll(depth, 1)
            assert_same(genai_ops.bf16bf16bf16(x, reordered), torch.ones(5, 1, dtype=BF16))


def test_groups_of_unequal_depth_can_be_split(simulator, arch):
    row = next(row for row in ck_tiles(arch) if row.family == "bf16")
    xs, ws = ([integers(n, k, dtype=BF16) for k in (24, 2000, 700)] for n in (19, 35))
    with use_kernel(f"{row.name}_split4"):
        check_op("bf16bf16bf16_grouped", xs, ws)
    assert "reduce" in units_run(simulator)


def test_no_tile_takes_a_list_whose_depths_need_different_kernels(simulator, arch):
    own = genai_ops.default_fp8()
    for row in ck_tiles(arch):
        if row.family == "rowwise" and row.tile[0] <= 32:
            groups = (rowwise_operands(8, 20, steps * row.tile[2], own, own) for steps in (4, 5, 6))
            with use_kernel(row.name):
                check_op("f8f8bf16_rowwise_grouped", *map(list, zip(*groups, strict=True)))


def test_experts_without_rows_take_no_blocks(arch):
    found = explain("f8f8bf16_rowwise_grouped_stacked", (8, 4096, 2048), arch, groups=256)
    assert found.blocks == 8 * 4096 // found.tile[1]


def test_a_large_result_bounds_the_slices(arch):
    assert explain("i8i8bf16", (4096, 4096, 8192), arch, split_k=512).split_k == 4


@pytest.mark.parametrize("kernel", ["", "skinny", "skinny_split2"])
def test_groups_along_n_take_a_block_for_each_tile(simulator, arch, kernel):
    own, offsets = genai_ops.default_fp8(), torch.tensor([70, 70, 75, 200])
    operands = (
        integers(4, 37, 64, dtype=own),
        integers(203, 64, dtype=own),
        scales(4, 37),
        scales(203),
    )
    outputs = [torch.zeros(37, 203, dtype=BF16) for _ in range(2)]
    with use_kernel(kernel):
        for module, output in zip((genai_ops, genai_ops.reference), outputs, strict=True):
            module.f8f8bf16_rowwise_grouped_mm(*operands, offsets, output)
    assert_same(*outputs)
    names = "XQ", "WQ", "x_scale", "w_scale", "offsets", "output"
    given = dict(zip(names, (*operands, offsets, output), strict=True))
    found = explain("f8f8bf16_rowwise_grouped_mm", (37, 203, 64), arch, **given)
    assert found.blocks == -(-37 // found.tile[0]) * (203 // found.tile[1] + 4)


@pytest.mark.parametrize("layer", LAYERS_OF_8_BITS)
@pytest.mark.parametrize("m", [1, 16, 4096])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_layer_takes_two_launches(arch, layer, m, dtype):
    operands = {"input": torch.empty(m, 4096, dtype=dtype), "bias": torch.empty(1024, dtype=dtype)}
    found = explain(layer, (m, 1024, 4096), arch, **operands)
    most = {"weight-only": 1, "tensorwise": 3}.get(LAYERS_OF_8_BITS[layer], 2) + (found.split_k > 1)
    assert (found.launches <= most, found.copies) == (True, 0)


@pytest.mark.parametrize(
    "op", ["f8f8bf16", "i8i8bf16_dynamic", "f8f8bf16_groupwise", "f8f8bf16_blockwise"]
)
def test_scales_are_read_in_place(arch, op):
    assert explain(op, (4096, 4096, 4096), arch).launches == 1


HEADER = "cu_num,M,N,K,kernelName\n"


def test_a_table_of_winners_is_read(tmp_path):
    (path := tmp_path / "tuned.csv").write_text(
        HEADER + "80,8,64,256,a8w8_blockscale_1x128x128_256x16x64x128_16x16\n80,8,64,256,assembly\n"
    )
    assert list(tile_choices.read_winners(path)) == [
        (("f8f8bf16_groupwise", 80, (8, 64, 256), 1), (16, 64, 128))
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,N,K\n1,2,3\n", "line 1: no column is named cu_num"),
        (HEADER + "80,eight,64,256,a8w8_rowwise_256x16x64x128_\n", "line 2: .*'eight'"),
        (HEADER + " " * 2**24, "over the limit of 16 MiB"),
    ],
    ids=["untuned", "word", "huge"],
)
def test_a_bad_table_names_its_cause(tmp_path, text, message):
    (path := tmp_path / "tuned.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        list(tile_choices.read_winners(path))
