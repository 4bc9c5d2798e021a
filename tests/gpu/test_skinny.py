"""Our own GEMM for 1 to 4 rows on AMD."""

import pytest
import torch

import genai_ops
from genai_ops import explain
from genai_ops.runtime.backends import use_kernel
from gpu.problems import architecture_of, check_family
from simulated import units_run
from support import E4M3, check_op, integers, powers_of_two, rowwise_operands

FAMILIES = ("rowwise", "preshuffled", "blockwise", "weight_only", "bf16", "int8")


def dense_only(op, *arguments, **options):
    if "grouped" not in op:
        check_op(op, *arguments, **options)


@pytest.mark.parametrize("m", [1, 2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_count_of_rows(simulator, family, m):
    """K takes every wave round its loop more than once, and ends within a step."""
    n, k = (16, 8512) if family == "preshuffled" else (7, 8528)
    units_run(simulator)
    check_family(family, m, n, k, check_op=dense_only)
    assert units_run(simulator) - {"copies"} == {"skinny"}
    with use_kernel("skinny_split3"):
        check_family(family, m, n, 1344, check_op=dense_only)
    assert units_run(simulator) - {"copies"} == {"skinny", "reduce"}


@pytest.mark.parametrize(("n", "columns"), [(4880, 8), (9744, 16)])
@pytest.mark.parametrize("family", FAMILIES)
def test_wider_blocks(simulator, family, n, columns):
    n -= 5 * (family != "preshuffled")
    assert explain("bf16bf16bf16", (3, n, 320), architecture_of(simulator)).tile[1] == columns
    check_family(family, 3, n, 320, check_op=dense_only)


@pytest.mark.parametrize("family", ["rowwise", "rowwise_grouped", "blockwise"])
def test_it_takes_any_rows_if_it_is_chosen(simulator, family):
    units_run(simulator)
    with use_kernel("skinny"):
        check_family(family, 9, 133, 400)
    assert units_run(simulator) - {"copies", "table"} == {"skinny"}


def test_what_lies_past_k_does_not_reach_the_sums(simulator):
    """A lane past the end reads the last bytes again, and an absent block has the last scale."""
    x, w, *scales = rowwise_operands(2, 5, 48, E4M3, E4M3)
    w.view(torch.uint8)[1, -1] = 0x7F
    check_op("f8f8bf16_rowwise", x, w, *scales)
    x, w = (
        integers(*shape, dtype=genai_ops.default_fp8()).float().abs() + 1
        for shape in [(1, 384)] * 2
    )
    x_scale = powers_of_two(3, 1).index_fill(0, torch.tensor(2), torch.inf)
    operands = (each.to(genai_ops.default_fp8()) for each in (x, w))
    assert genai_ops.f8f8bf16_groupwise(*operands, x_scale, torch.ones(3, 1)).item() == torch.inf


@pytest.mark.parametrize(
    "op", ["f8f8bf16_rowwise", "Fp8Linear", "Fp8Linear-groupwise", "bf16bf16bf16"]
)
@pytest.mark.parametrize("n", [1280, 4096, 57344])
def test_it_fills_the_device(simulator, op, n):
    found = explain(op, (1, n, 8192), architecture_of(simulator))
    assert (found.kernel, found.split_k, found.copies) == ("skinny", 1, 0)
    assert found.blocks >= 304
