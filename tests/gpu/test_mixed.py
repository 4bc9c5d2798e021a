"""The three ways in which a GPU runs a 4-bit or MX GEMM, and the choice among them."""

import pytest
import torch

import genai_ops
from genai_ops import explain, reference
from genai_ops._backends import use_kernel
from genai_ops.nn import QuantizedLinear
from gpu.problems import empty
from low_bit import (
    GROUPED_MM,
    INT4_OPS,
    KINDS,
    dense_call,
    grouped_by_depth,
    grouped_by_rows,
    int4_operands,
)
from simulated import only_recording, units_run
from support import BF16, assert_same, check_op, integers

GPUS = ("gfx942", "gfx950", "sm_90a", "sm_80")
WAYS = ("mixed_skinny", "mixed_widen")
WIDENING = "copy w, widening a chunk"


@pytest.fixture(params=GPUS)
def gpu(request, simulated_as):
    """Its architecture and its back end, with no launches on record."""
    units_run(backend := simulated_as(request.param))
    return request.param, backend


@pytest.fixture(params=WAYS)
def way(request, gpu):
    with use_kernel(request.param):
        yield
    assert ("mixed_skinny" in units_run(gpu[1])) == (request.param == "mixed_skinny")


def check(op, arguments):
    assert_same(getattr(genai_ops, op)(**arguments), getattr(reference, op)(**arguments))


def test_each_way_on_several_bands_and_chunks(way):
    for op in INT4_OPS:
        check_op(op, *int4_operands(op, 19, 144, 160, 32), stored=["guarded"])
    for kind in KINDS.keys() - {"mxfp8"}:
        check(*dense_call(kind, 19, 131, 96))


def test_each_way_on_batches_and_groups(way):
    op = "bf16i4bf16_rowwise_batched"
    check_op(op, *int4_operands(op, 5, 131, 64, 32, stack=(3,)))
    op, sizes = "bf16i4bf16_shuffled_grouped", [17, 0, 2]
    check_op(op, *int4_operands(op, 21, 144, 64, 32, stack=(3,)), torch.tensor(sizes))
    for kind in ("nvfp4", "mxfp8"):
        check(GROUPED_MM[kind], grouped_by_rows(kind, sizes, 131, 64))
        check(GROUPED_MM[kind], grouped_by_depth(kind, 5, 131, [160, 0, 32]))


def test_the_skinny_kernel_on_a_deep_k(gpu):
    """Every wave goes round its loop more than once, and K ends within a step."""
    op = "bf16i4bf16_rowwise"
    check_op(op, *int4_operands(op, 2, 5, 4368, 48), stored=["guarded"])
    assert units_run(gpu[1]) == {"mixed_skinny"}


@pytest.mark.parametrize("recipe", ["int4", "mxfp4", "nvfp4", "mxfp8"])
def test_few_rows_read_any_layer_in_place(gpu, recipe):
    for m in (1, 16):
        found = explain(f"QuantizedLinear-{recipe}", (m, 4096, 4096), gpu[0])
        assert (found.launches, found.kernel, found.warnings) == (1, "mixed_skinny", ())


def test_many_rows_take_the_librarys_tile_where_it_has_one(gpu):
    arch, shape = gpu[0], (512, 4096, 4096)
    for op, families in {
        "QuantizedLinear-int4": {"gfx942": "int4", "gfx950": "int4", "sm_90a": "int4"},
        "QuantizedLinear-nvfp4": {"sm_90a": "fp4"},
        "f4f4bf16": {"gfx950": "mxfp4", "sm_90a": "fp4"},
        "QuantizedLinear-mxfp8": {},
    }.items():
        found = explain(op, shape, arch)
        assert found.kernel.startswith(families.get(arch, ("bf16", "pipelined")))
        assert (WIDENING in found.steps) == (arch not in families)


def test_a_weight_is_widened_64_mib_at_a_time(gpu):
    found = explain("QuantizedLinear-mxfp8", (512, 32768, 8192), gpu[0])
    assert (found.steps.count(WIDENING), found.split_k) == (32768 * 8192 * 2 // 2**26, 1)


@pytest.mark.parametrize("recipe", ["int4", "mxfp8"])
@pytest.mark.parametrize("m", [3, 70])
def test_a_layer_that_was_packed_for_a_cpu(gpu, recipe, m):
    with genai_ops.use_backend("cpu"):
        layer = QuantizedLinear(64, 21, False, recipe=recipe)
        state = layer.state_dict()
        state["weight"] = integers(*state["weight"].shape, dtype=state["weight"].dtype)
        state["weight_scale"].fill_(1 if recipe == "int4" else 127)
        layer.load_state_dict(state)
        expected = layer(x := integers(m, 64, dtype=BF16))
    assert_same(layer(x), expected)


def test_a_slower_kernel_is_not_silent(gpu):
    scale, w = empty(8, 1024, dtype=BF16), empty(1024, 512, dtype=torch.int8)
    with only_recording(gpu[1]), pytest.warns(UserWarning, match="slower kernel.*is preshuffled"):
        genai_ops.bf16i4bf16_shuffled(empty(1, 1024, dtype=BF16), w, scale, scale)


def test_what_lies_past_k_does_not_reach_the_sums(gpu):
    """The bytes after each row would overflow under its scale."""
    w = torch.full((2, 16), 0x77, dtype=torch.uint8)[:, :8].fill_(0x11)
    x, scales = w[:1].clone(), (torch.full((rows, 1), e).byte() for rows, e in ((1, 20), (2, 253)))
    y = genai_ops.f4f4bf16(x, w, *scales, mxfp4_block_size=16)
    assert y.tolist() == [[2.0**21] * 2]
