"""The INT4 quantizers give the reference's bits, and preshuffle as CUDA does."""

import pytest
import torch

import genai_ops
from genai_ops.ops.codes import block_values, joined_nibbles
from genai_ops.reference.linear import int4_scales
from low_bit import random_bytes
from support import BF16, E4M3, FLOATS, LAYOUTS, all_codes, assert_same, check_op, laid_out, name_of

pytestmark = pytest.mark.best_cpu_only


@pytest.mark.parametrize("dtype", [*FLOATS, E4M3], ids=name_of)
@pytest.mark.parametrize(
    ("shape", "group"),
    [((5, 256), 128), ((2, 3, 12), 2), ((3, 64), 128), ((0, 32), 16), ((3, 0), 16)],
    ids=name_of,
)
def test_quantizing_by_group(shape, group, dtype):
    x = torch.randn(shape).to(dtype)
    for op in ("int4_row_quantize", "int4_row_quantize_zp"):
        for layout in LAYOUTS[:4]:
            results = check_op(op, x, group, stored=[layout])
            assert all(each.is_contiguous() for each in results)


def test_known_codes():
    x = torch.tensor([[-16.0, 3, 5, 16], [0, 0, 0, 0], [1, 2.5, 3.5, 16]])
    q, scale = genai_ops.int4_row_quantize(x, 4)
    assert q.tolist() == [[-8, 2, 2, 7], [0, 0, 0, 0], [0, 1, 2, 7]]
    assert_same(scale, torch.tensor([[2, 1e-6 / 8, 2]]))
    q, scale, zero = genai_ops.int4_row_quantize_zp(x[2:], 4)
    assert (q.tolist(), scale.item(), zero.item()) == ([[-8, -6, -6, 7]], 1, 9)
    assert genai_ops.pack_int4(q).view(torch.uint8).tolist() == [[0xA8, 0x7A]]


def test_a_nan_spoils_only_its_own_groups_scale():
    x = torch.randn(2, 32)
    x[1, 3] = torch.nan
    for op in ("int4_row_quantize", "int4_row_quantize_zp"):
        assert check_op(op, x, 16)[1].isnan().tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=name_of)
@pytest.mark.parametrize(
    "shape", [(16, 16), (48, 48), (32, 24), (20, 32), (2, 32, 32), (0, 16)], ids=name_of
)
def test_preshuffling_follows_the_formulas_and_keeps_its_input(shape, dtype):
    w, scale = random_bytes(*shape), (torch.rand(*shape[:-2], 2, shape[-2]) * 9).to(dtype)
    before = w.clone()
    for layout in LAYOUTS[:4]:
        shuffled, _ = check_op("preshuffle_i4", w, scale, stored=[layout])
    assert_same(w, before)
    is_whole = shape[-2] % 16 == 0 and shape[-1] % (8 if dtype == BF16 else 16) == 0
    assert torch.equal(shuffled, w) == (not is_whole or not w.numel())


def test_the_table_saturates():
    _, table = check_op("preshuffle_i4", random_bytes(127, 8), all_codes(E4M3)[None, :127])
    assert table.float().view(127, 8)[[0x38, 126]].tolist() == [list(range(-8, 0)), [-448] * 8]


@pytest.mark.parametrize("options", [("fp8",), ("bf16", True), ("bf16", False)], ids=name_of)
@pytest.mark.parametrize("shape", [(16, 128), (2, 5, 64)], ids=name_of)
def test_quantize_int4_preshuffle(backend, shape, options):
    check_op("quantize_int4_preshuffle", torch.randn(shape).to(BF16), 32, *options)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_the_recipes_search_for_scales(backend, dtype):
    x = (torch.randn(3, 192) * 2.0 ** torch.randint(-12, 12, (3, 1))).to(dtype)
    x[0, :64], x[1, 0] = 0, -x[1, :32].abs().max()
    for block, layout in ((16, "contiguous"), (32, "padded rows"), (96, "transposed")):
        codes, scale = torch.ops.genai_ops.quantize_int4(laid_out(x, layout), block, None)
        assert_same(scale, int4_scales(x, block))
        steps = (x.float() / scale.float().repeat_interleave(block, 1)).nan_to_num(0)
        assert_same(codes, joined_nibbles(steps.round().clamp(-8, 7).to(torch.int8)))


def test_the_search_follows_importance_and_keeps_a_nan(backend):
    x, importance = torch.randn(3, 32), torch.full((32,), 1e-6)
    x[0, 5], x[1, 3], x[2, 31], importance[5] = 1.2345, torch.nan, torch.inf, 1
    codes, scale = torch.ops.genai_ops.quantize_int4(x, 32, importance)
    assert abs(block_values(codes, "int4", scale)[0, 5] / 1.2345 - 1) < 2**-8
    assert scale.isnan().flatten().tolist() == [False, True, True]
