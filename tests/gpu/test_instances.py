"""Every CK instance gives the reference's answer, with K whole and split."""

from itertools import cycle

import pytest
import torch

import genai_ops
from genai_ops import reference
from genai_ops._backends import use_kernel
from gpu.problems import (
    ROWS,
    architecture_of,
    check_family,
    check_instance,
    ck_tiles,
    empty,
    forms_of,
    ragged,
    row_id,
    takes_odd_steps,
)
from simulated import only_recording, units_run
from support import BF16, E4M3, assert_same, check_op, integers, laid_out, rowwise_operands, scales


@pytest.mark.parametrize(("architecture", "row"), ROWS, ids=row_id)
def test_each_instance_on_ragged_edges_and_several_steps_of_k(simulated_as, architecture, row):
    backend = simulated_as(architecture)
    units_run(backend)
    check_instance(row)
    assert units_run(backend) - {"table", "copies"} == {row.name}
    # Slices of an odd and of an even count of steps.
    for (slices, steps), form in zip(
        [(3, 9 if takes_odd_steps(row) else 12), (2, 8)], cycle(forms_of(row))
    ):
        with use_kernel(f"{row.name}_split{slices}"):
            check_family(form, *ragged(row, steps))
        assert units_run(backend) - {"table", "copies"} == {row.name, "reduce"}


@pytest.mark.parametrize(("architecture", "row"), ROWS, ids=row_id)
def test_each_instance_on_the_fewest_steps_that_it_takes(simulated_as, architecture, row):
    backend, is_v1 = simulated_as(architecture), row.pipeline.endswith("v1")
    if row.any_k or (is_v1 and row.family == "blockwise"):
        # A K of one block of scales makes a rowwise problem.
        fewest = {"blockwise": 128, "f32": 64 + 16}.get(row.family, 0) // row.tile[2] + 1
    else:
        fewest = 2 if is_v1 else 3 if takes_odd_steps(row) else 4
    for steps in {fewest, max(fewest, 2)}:
        units_run(backend)
        with use_kernel(row.name):
            check_family(row.family, 7, 16, ragged(row, steps)[2])
        assert row.name in units_run(backend)


def test_a_kernel_that_cannot_run_the_problem_is_not_forced_on_it(simulator):
    largest = [row for row in ck_tiles(architecture_of(simulator)) if row.family == "rowwise"][-1]
    with use_kernel(largest.name):
        check_op("f8f8bf16_rowwise", *rowwise_operands(5, 7, 33))


@pytest.mark.parametrize("m", [1, 40])
def test_a_misaligned_preshuffled_weight(simulator, m):
    own = genai_ops.default_fp8()
    x, w, *rest = rowwise_operands(m, 32, 512, own, own)
    shuffled = laid_out(genai_ops.ck_preshuffle(w), "misaligned")
    y = genai_ops.f8f8bf16_rowwise_preshuffle(x, shuffled, *rest)
    assert_same(y, reference.f8f8bf16_rowwise(x, w, *rest))


def spread(tensor):
    """Rows 4 MiB apart, so that 512 of them pass 2^31 bytes. The gaps are never touched."""
    strides = (2**22 // tensor.element_size(), 1)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


@pytest.mark.filterwarnings("error")
def test_operands_past_2_to_the_31_bytes(simulator):
    own, m, n = genai_ops.default_fp8(), 530, 520
    x, w, *row_scales = rowwise_operands(m, n, 32, own, own)
    bias, output = torch.randn(n), spread(torch.zeros(m, n, dtype=BF16))
    units_run(simulator)
    genai_ops.f8f8bf16_rowwise_out(spread(x), spread(w), *row_scales, output, bias)
    assert "copies" not in units_run(simulator)
    assert_same(output, reference.f8f8bf16_rowwise(x, w, *row_scales, bias))

    sizes = torch.tensor([3, 0, 520, 5])
    rest = (row_scales[0], scales(4, n), sizes)
    y = genai_ops.f8f8bf16_rowwise_grouped_stacked(spread(x), spread(w).expand(4, n, 32), *rest)
    assert_same(y, reference.f8f8bf16_rowwise_grouped_stacked(x, w.expand(4, n, 32), *rest))


def test_a_tile_takes_fewer_rows_where_they_are_huge(simulator):
    found = genai_ops.explain("bf16bf16bf16", (16, 32, 2**26), architecture_of(simulator), units=1)
    assert found.blocks == (16 // 8) * (32 // 8)  # Eight rows of 2^27 bytes fill 2^30.
    with only_recording(simulator), pytest.raises(RuntimeError, match=r"at most 2\^30 bytes"):
        genai_ops.bf16bf16bf16(*[torch.empty(1, 2**30, dtype=BF16)] * 2)


def test_more_groups_than_a_wave_or_one_launch_takes(simulator):
    sizes = torch.randint(0, 3, (150,))
    x, w = integers(int(sizes.sum()) + 2, 16, dtype=BF16), integers(150, 5, 16, dtype=BF16)
    check_op("bf16bf16bf16_grouped_stacked", x, w, sizes)
    check_op("bf16bf16bf16_grouped", list(x[:-2].split(sizes.tolist())), list(w))
    check_op("quantize_fp8_group", x, 8, None, sizes)
    operands = (x.to(E4M3), w.to(E4M3), scales(len(x)), scales(150, 5), sizes.cumsum(0))
    outputs = [torch.zeros(len(x), 5, dtype=BF16) for _ in range(2)]
    for module, output in zip((genai_ops, reference), outputs, strict=True):
        module.f8f8bf16_rowwise_grouped_mm(*operands, output)
    assert_same(*outputs)


@pytest.mark.parametrize(
    ("dtype", "k", "reason"),
    [(torch.float8_e5m2, 1024, "needs it in float8_e4m3fn"), (None, 1025, "not a multiple of 16")],
)
def test_copying_a_large_weight_is_not_silent(simulator, dtype, k, reason):
    operands = (empty(1, k), empty(1024, k, dtype=dtype), torch.ones(1), torch.ones(1024))
    with only_recording(simulator), pytest.warns(UserWarning, match=f"each call copies.*{reason}"):
        genai_ops.f8f8bf16_rowwise(*operands)
