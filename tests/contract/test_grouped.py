"""The batched and grouped GEMMs give the reference's answer, and refuse bad group sizes."""

import ctypes
import mmap
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import genai_ops
from genai_ops import reference
from samples import sample
from support import (
    BF16,
    E4M3,
    FP8,
    LAYOUTS,
    assert_same,
    ceil_div,
    check_op,
    guarded,
    integers,
    laid_out,
    powers_of_two,
    scales,
)

pytestmark = pytest.mark.kernels("gemm", "quantize")

layouts = st.lists(st.sampled_from(LAYOUTS), min_size=6, max_size=6)
group_sizes = st.lists(st.one_of(st.integers(0, 3), st.integers(0, 40)), max_size=5)
index_dtypes = st.sampled_from([torch.int32, torch.int64])
spare = st.sampled_from([0, 0, 3, 20])  # What no group covers.
ns, ks = st.integers(0, 50), st.integers(0, 150)


def fp8(x_shape, w_shape, dtype=E4M3):
    x, w = integers(*x_shape, dtype=dtype), integers(*w_shape, dtype=dtype)
    return x, w, scales(*x_shape[:-1]), scales(*w_shape[:-1])


def check_filling(op, *args, name, shape, stored, **options):
    """The op returns the tensor that it was given, and leaves in it what the reference does."""
    expected = torch.full(shape, 7, dtype=BF16)
    output = laid_out(expected.clone(), stored[-1])
    placed = [
        laid_out(a, layout) if a is not None else a for a, layout in zip(args, stored, strict=False)
    ]
    assert getattr(genai_ops, op)(*placed, **{name: output}, **options) is output
    assert_same(output, getattr(reference, op)(*args, **{name: expected}, **options))


@given(
    b=st.integers(0, 4),
    m=st.integers(0, 30),
    n=ns,
    k=ks,
    dtype=st.sampled_from(FP8),
    bias=st.booleans(),
    stored=layouts,
)
def test_batched(backend, b, m, n, k, dtype, bias, stored):
    args = (*fp8((b, m, k), (b, n, k), dtype), torch.randn(b, n) if bias else None)
    check_op("f8f8bf16_rowwise_batched", *args, stored=stored)
    check_filling("f8f8bf16_rowwise_batched", *args, name="output", shape=(b, m, n), stored=stored)


@given(shapes=st.lists(st.tuples(st.integers(0, 30), ns, ks), max_size=4), stored=layouts)
def test_lists(backend, shapes, stored):
    forms = {"": shapes, "_cat": [(m, shapes[0][1], k) for m, _, k in shapes] or [(0, 3, 4)]}
    for suffix, groups in forms.items():
        operands = [fp8((m, k), (n, k)) for m, n, k in groups]
        lists = [[group[i] for group in operands] for i in range(4)]
        check_op("f8f8bf16_rowwise_grouped" + suffix, *lists, stored=stored)
        dense = [[codes.to(BF16) for codes in each] for each in lists[:2]]
        check_op("bf16bf16bf16_grouped" + suffix, *dense, stored=stored)


def test_lists_with_leading_dimensions(backend):
    xs, w = [integers(2, 3, 8, dtype=BF16), integers(8, dtype=BF16)], integers(5, 8, dtype=BF16)
    assert [y.shape for y in check_op("bf16bf16bf16_grouped", xs, [w, w])] == [(2, 3, 5), (5,)]
    assert check_op("bf16bf16bf16_grouped_cat", xs, [w, w]).shape == (7, 5)


@given(sizes=group_sizes, spare=spare, n=ns, k=ks, index_dtype=index_dtypes, stored=layouts)
def test_stacked(backend, sizes, spare, n, k, index_dtype, stored):
    m, counts = sum(sizes) + spare, torch.tensor(sizes, dtype=index_dtype)
    x, w, *row_scales = fp8((m, k), (len(sizes), n, k))
    check_op("f8f8bf16_rowwise_grouped_stacked", x, w, *row_scales, counts, stored=stored)
    dense = ("bf16bf16bf16_grouped_stacked", x.to(BF16), w.to(BF16), counts)
    check_op(*dense, stored=stored)
    check_filling(*dense, name="out", shape=(m, n), stored=stored, num_sms=8)


@given(sizes=group_sizes, spare=spare, n=st.integers(0, 280), k=st.integers(0, 400), stored=layouts)
def test_stacked_groupwise(backend, sizes, spare, n, k, stored):
    m, g, along = sum(sizes) + spare, len(sizes), ceil_div(k, 128)
    block_scales = powers_of_two(m, along), powers_of_two(g, along, ceil_div(n, 128))
    operands = (integers(m, k), integers(g, n, k), *block_scales, torch.tensor(sizes).long())
    check_op("f8f8bf16_groupwise_grouped", *operands, stored=stored)


@pytest.mark.parametrize("k_major", [True, False])
def test_stacked_groupwise_reads_what_the_quantizers_write(backend, k_major):
    sizes, x = torch.tensor([3, 0, 20, 1]), torch.randn(24, 300) * torch.rand(24, 1)
    weights = [
        genai_ops.quantize_fp8_block(w, 128, 128, k_major=False) for w in torch.randn(4, 140, 300)
    ]
    wq, w_scale = (torch.stack(parts) for parts in zip(*weights, strict=True))
    xq, x_scale = genai_ops.quantize_fp8_group(x, m_sizes=sizes, k_major=k_major)
    y = genai_ops.f8f8bf16_groupwise_grouped(xq, wq, x_scale, w_scale, sizes)
    for g, (rows, result) in enumerate(
        zip(x.split(sizes.tolist()), y.split(sizes.tolist()), strict=True)
    ):
        q, scale = genai_ops.quantize_fp8_group(rows, k_major=False)
        alone = genai_ops.f8f8bf16_groupwise(q, wq[g], scale, w_scale[g])
        # On a GPU the two may take different tiles, which sum in different orders.
        slack = 2**-7 * float(alone.abs().max()) if alone.is_cuda and alone.numel() else 0
        torch.testing.assert_close(result, alone, rtol=0, atol=slack)


@given(sizes=group_sizes, spare=spare, n=ns, k=ks, index_dtype=index_dtypes, stored=layouts)
def test_dynamic(backend, sizes, spare, n, k, index_dtype, stored):
    g, m, counts = len(sizes), max(sizes, default=0) + spare, torch.tensor(sizes, dtype=index_dtype)
    x, w, x_scale, w_scale = fp8((g, m, k), (g, n, k))
    in_use = torch.arange(m) < counts[:, None]
    x_scale[~in_use] = torch.nan
    args = (x, w, x_scale, w_scale, counts)
    y = check_op("f8f8bf16_rowwise_grouped_dynamic", *args, stored=stored)
    assert_same(genai_ops.f8f8bf16_rowwise_grouped_dynamic(*args, False)[in_use], y[in_use])
    check_op("bf16bf16bf16_grouped_dynamic", x.to(BF16), w.to(BF16), counts, stored=stored)


@pytest.mark.parametrize("cut", ["M", "N", "K", None])
@given(sizes=group_sizes, spare=spare, m=st.integers(0, 20), n=ns, k=ks, stored=layouts)
def test_offsets(backend, cut, sizes, spare, m, n, k, stored):
    g, total = len(sizes), sum(sizes) + spare
    x_shape, w_shape, shape = {
        "M": ((total, k), (g, n, k), (total, n)),
        "N": ((g, m, k), (total, k), (m, total)),
        "K": ((m, total), (n, total), (g, m, n)),
        None: ((g, m, k), (g, n, k), (g, m, n)),
    }[cut]
    x, w, *row_scales = fp8(x_shape, w_shape)
    if cut == "K":
        row_scales = scales(g * m), scales(g * n)
    offsets = torch.tensor(sizes).cumsum(0).int() if cut else None
    check_filling(
        "f8f8bf16_rowwise_grouped_mm",
        x,
        w,
        *row_scales,
        offsets,
        name="output",
        shape=shape,
        stored=stored,
    )


@pytest.mark.best_cpu_only
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((48, 32), (2, 16, 32)), ((2, 16, 32), (48, 32)), ((16, 48), (32, 48))],
    ids=["M", "N", "K"],
)
@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no such op")
def test_offsets_cut_as_torchs_do(backend, x_shape, w_shape):
    x, w, offsets = integers(*x_shape), integers(*w_shape), torch.tensor([16, 48]).int()
    expected = torch._grouped_mm(x.to(BF16), w.to(BF16).mT, offsets)
    groups = 2 if x.dim() == w.dim() else 1
    ones = (torch.ones(groups * codes.shape[:-1].numel()) for codes in (x, w))
    y = genai_ops.f8f8bf16_rowwise_grouped_mm(x, w, *ones, offsets, torch.empty_like(expected))
    assert_same(y, expected)


def test_uneven_groups_on_many_threads(backend):
    sizes = torch.tensor([1, 0, 300, 2, 0, 0, 7, 33] * 2)
    operands = fp8((int(sizes.sum()), 300), (16, 50, 300))
    for threads in (2, 5):
        torch.set_num_threads(threads)
        check_op("f8f8bf16_rowwise_grouped_stacked", *operands, sizes)


@pytest.mark.host_memory
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=["fp8", "bf16"])
def test_an_empty_groups_weight_is_never_read(backend, dtype):
    sizes, n, k = torch.tensor([0, 2, 0, 20, 0]), mmap.PAGESIZE // 128, 128
    x, w, *row_scales = fp8((22, k), (5, n, k), dtype)
    calls = (
        {"bf16bf16bf16_grouped_stacked": ()}
        if dtype == BF16
        else {
            "f8f8bf16_rowwise_grouped_stacked": row_scales,
            "f8f8bf16_groupwise_grouped": (
                powers_of_two(22, 1),
                powers_of_two(5, 1, ceil_div(n, 128)),
            ),
        }
    )
    locked = guarded(w)
    for expert in locked[::2]:
        pages = ctypes.c_void_p(expert.data_ptr()), ctypes.c_size_t(expert.nbytes)
        assert ctypes.CDLL(None).mprotect(*pages, 0) == 0
    for op, op_scales in calls.items():
        y = getattr(genai_ops, op)(x, locked, *op_scales, sizes)
        assert_same(y, getattr(reference, op)(x, w, *op_scales, sizes))


BAD_SIZES = [
    ([-1, 2], "[0] is -1, but must not be negative"),
    ([4, -1], "[0] is 4, but "),
    ([2, 2], "has only 1 rows left after the groups before it"),
    ([1, 2**63 - 1], "[1] is 9223372036854775807, but "),
]
BAD_ENDS = [
    ([-1, 2], "offsets[0] is -1, but must not be negative"),
    ([2, 1], "offsets[1] is 1 and offsets[0] is 2, but the ends of groups must not decrease"),
    ([1, 9], "offsets[1] is 9, but "),
]
BAD_COUNTS = [([-1, 2], "[0] is -1, but "), ([1, 4], "allows 0 to 3")]
SIZED_OPS = [
    ("f8f8bf16_rowwise_grouped_stacked", "M_sizes", BAD_SIZES),
    ("f8f8bf16_groupwise_grouped", "M_sizes", BAD_SIZES),
    ("bf16bf16bf16_grouped_stacked", "M_sizes", BAD_SIZES),
    ("quantize_fp8_group", "m_sizes", BAD_SIZES),
    ("f8f8bf16_rowwise_grouped_mm", "offsets", BAD_ENDS),
    ("f8f8bf16_rowwise_grouped_dynamic", "zero_start_index_M", BAD_COUNTS),
    ("bf16bf16bf16_grouped_dynamic", "zero_start_index_M", BAD_COUNTS),
]


@pytest.mark.host_memory
@pytest.mark.best_cpu_only
@pytest.mark.parametrize(("op", "name", "cases"), SIZED_OPS, ids=[op for op, *_ in SIZED_OPS])
def test_bad_sizes_raise_and_write_nothing(backend, op, name, cases):
    arguments = sample(op)
    for values, message in cases:
        with pytest.raises(ValueError, match=f"^{op}: (?={name}).*{re.escape(message)}"):
            getattr(genai_ops, op)(**arguments | {name: torch.tensor(values)})
    for output in arguments.keys() & {"out", "output"}:
        assert (arguments[output] == 1).all()


@pytest.mark.host_memory
@pytest.mark.best_cpu_only
@pytest.mark.parametrize(("values", "message"), BAD_ENDS)
def test_bad_offsets_along_n_and_k(backend, values, message):
    offsets = torch.tensor(values, dtype=torch.int32)
    for x_shape, shape in (((2, 3, 8), (3, 5)), ((3, 8), (2, 3, 5))):
        output, w_scale = torch.ones(shape, dtype=BF16), scales(5 if len(shape) == 2 else 10)
        operands = (integers(*x_shape), integers(5, 8), scales(6), w_scale)
        with pytest.raises(ValueError, match=re.escape(message)):
            genai_ops.f8f8bf16_rowwise_grouped_mm(*operands, offsets, output)
        assert (output == 1).all()


@pytest.mark.parametrize(("n", "k"), [(128, 256), (144, 192), (20, 130)])
def test_preshuffled_groupwise(backend, n, k):
    sizes, along = torch.tensor([2, 0, 35]), ceil_div(k, 128)
    x, w = integers(38, k), integers(3, n, k)
    factors = powers_of_two(38, along), powers_of_two(3, along, ceil_div(n, 128))
    shuffled = check_op("preshuffle_b_mfma", w)
    y = check_op("f8f8bf16_groupwise_grouped_preshuffle", x, shuffled, *factors, sizes)
    assert_same(y, reference.f8f8bf16_groupwise_grouped(x, w, *factors, sizes))
