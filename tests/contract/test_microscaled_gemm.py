"""The MXFP4, MXFP8 and NVFP4 GEMM ops give the reference's results, in every form."""

from itertools import product

import pytest
import torch

import genai_ops
from genai_ops import reference
from genai_ops.ops import storage_types
from low_bit import GROUPED_MM, KINDS, as_stacked, dense_call, grouped_by_depth, grouped_by_rows
from support import BF16, LAYOUTS, assert_same, check_op, laid_out, name_of

pytestmark = [pytest.mark.kernels("gemm"), pytest.mark.in_turn]

DENSE = [kind for kind in KINDS if kind != "mxfp8"]
BOTH = ("x_scale", "w_scale")
SHAPES = [
    *((m, 16, 32) for m in (1, 65)),
    (2, 1, 16),
    (3, 35, 48),
    (4, 130, 96),
    (17, 33, 256),
    (70, 19, 96),
    (1, 20, 1088),
    (66, 32, 544),
    (130, 7, 160),
    (0, 5, 32),
    (3, 0, 32),
    (3, 5, 0),
]


def check(op, arguments, stored=("guarded",)):
    return check_op(op, *arguments.values(), stored=stored)


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_shapes(backend, shape):
    for kind in DENSE:
        if shape[2] % KINDS[kind][2] == 0:
            check(*dense_call(kind, *shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [3, 65])
def test_layouts(backend, m, layout):
    for kind, plain in (("mxfp4", BOTH), ("nvfp4", ()), ("mx8mx4", ())):
        check(*dense_call(kind, m, 20, 128, plain), stored=[layout])


@pytest.mark.parametrize(("m", "n"), [(2, 5), (128, 5), (2, 128), (128, 128)])
def test_plain_scales_give_what_blocked_ones_do(backend, m, n):
    for kind, names in product(("mxfp4", "mx8mx4"), (BOTH, BOTH[:1], BOTH[1:])):
        op, plain = dense_call(kind, m, n, 128, names)
        blocked = plain | {name: reference.to_blocked(plain[name]) for name in names}
        assert_same(getattr(genai_ops, op)(**plain), getattr(reference, op)(**blocked))
        assert_same(getattr(reference, op)(**plain), getattr(reference, op)(**blocked))


@pytest.mark.best_cpu_only
@pytest.mark.parametrize("m", [3, 64])
def test_plain_scales_with_leading_sizes(backend, m):
    op, arguments = dense_call("mxfp4", 2 * m, 128, 128, BOTH)
    stacked = arguments | {name: arguments[name].view(2, m, -1) for name in ("XQ", "x_scale")}
    assert_same(check(op, stacked), reference.f4f4bf16(**arguments).view(2, m, 128))


@pytest.mark.best_cpu_only
def test_int8_scales_that_could_be_either_are_blocked(backend):
    op, arguments = dense_call("mxfp4", 128, 128, 128)
    square = arguments | {name: arguments[name].view(torch.int8).view(128, 4) for name in BOTH}
    assert_same(check(op, square), reference.f4f4bf16(**arguments))


@pytest.mark.best_cpu_only
def test_torchs_own_types_and_leading_sizes(backend):
    op, arguments = dense_call("mxfp4", 6, 5, 64)
    typed = {name: arguments[name].view(storage_types.FP4_PAIRS) for name in ("XQ", "WQ")}
    typed |= {name: arguments[name].view(storage_types.E8M0) for name in BOTH}
    y = check(op, arguments | typed | {"XQ": typed["XQ"].view(2, 3, 32)}, stored=["contiguous"])
    assert_same(y, reference.f4f4bf16(**arguments).view(2, 3, 5))
    for name in ("XQ", "WQ"):  # These need a copy.
        strided = laid_out(arguments[name], "every other").view(storage_types.FP4_PAIRS)
        assert_same(genai_ops.f4f4bf16(**arguments | typed | {name: strided}), y.view(6, 5))


@pytest.mark.parametrize("layout", ["contiguous", "padded rows", "transposed"])
def test_an_output_is_filled_and_returned(backend, layout):
    for kind in ("nvfp4", "mx8mx4"):
        op, arguments = dense_call(kind, 3, 18, 64)
        output = laid_out(torch.ones(3, 18, dtype=BF16), layout)
        assert getattr(genai_ops, op)(**arguments | {"output": output}) is output
        assert_same(output, getattr(reference, op)(**arguments))


@pytest.mark.parametrize(
    ("sizes", "spare_rows", "n", "k"),
    [((1, 0, 3), 0, 16, 96), ((0, 130, 2, 0), 3, 19, 160), ((4, 9), 1, 130, 32), ((0,), 2, 5, 32)],
    ids=name_of,
)
@pytest.mark.parametrize("kind", GROUPED_MM)
def test_groups_of_rows(backend, kind, sizes, spare_rows, n, k):
    arguments = grouped_by_rows(kind, sizes, n, k, spare_rows)
    y = check(GROUPED_MM[kind], arguments, stored=["guarded", "contiguous", "guarded", "guarded"])
    assert not y[sum(sizes) :].any()
    if kind in ("mxfp4", "nvfp4"):
        assert_same(check("f4f4bf16_grouped_stacked", as_stacked(arguments)), y)
    output = getattr(genai_ops, GROUPED_MM[kind])(**arguments | {"output": torch.ones_like(y)})
    assert_same(output, torch.cat([y[: sum(sizes)], torch.ones_like(y[sum(sizes) :])]))


@pytest.mark.parametrize(("kind", "plain"), [("mxfp4", BOTH), ("mx8mx4", BOTH[1:])])
def test_groups_with_plain_scales(backend, kind, plain):
    check(GROUPED_MM[kind], grouped_by_rows(kind, (2, 0, 66), 9, 96, 1, plain), ["contiguous"])


@pytest.mark.parametrize(
    ("m", "n", "depths"), [(3, 17, (32, 0, 160)), (130, 5, (0, 96, 64, 0))], ids=name_of
)
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "mxfp8"])
def test_groups_along_k(backend, kind, m, n, depths):
    arguments = grouped_by_depth(kind, m, n, depths)
    y = check(GROUPED_MM[kind], arguments, stored=["guarded", "contiguous", "guarded", "guarded"])
    # An empty group is written too.
    assert_same(getattr(genai_ops, GROUPED_MM[kind])(**arguments | {"output": y + 1}), y)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_each_groups_scales_may_start_anywhere(backend, kind):
    arguments = as_stacked(grouped_by_rows(kind, (2, 3), 5, 96))
    expected, (first, second) = (
        reference.f4f4bf16_grouped_stacked(**arguments),
        arguments["x_scale"].view(torch.uint8).chunk(2),
    )
    arguments["x_scale"] = torch.cat([second, torch.full_like(first, 255), first])
    arguments["starting_row_after_padding"] = torch.tensor([256, 0, 384])
    assert_same(check("f4f4bf16_grouped_stacked", arguments), expected)


@pytest.mark.kernels("gemm", "quantize")
@pytest.mark.parametrize("is_nv", [False, True], ids=["mxfp4", "nvfp4"])
def test_the_stacked_quantizers_feed_the_stacked_gemm(backend, is_nv):
    sizes, values = torch.tensor([3, 0, 5]), torch.tensor([-6, -1.5, 0, 0.5, 3, 4])
    x, w = (values[torch.randint(6, shape)] for shape in ((8, 96), (3, 7, 96)))
    x[..., ::16], w[..., ::16] = 6, 6  # So that neither loses anything.
    if is_nv:
        g = torch.tensor([2.0, 1, 8])
        xq, x_scale = genai_ops.nvfp4_quantize_stacked(sizes, x, g)
        parts = [genai_ops.triton_quantize_nvfp4(each, None) for each in w]
    else:
        xq, x_scale = genai_ops.quantize_mx4_stacked(sizes, x, 32, genai_ops.RoundingMode.even)
        parts = [genai_ops.triton_quantize_mx4(each, rounding_mode=2) for each in w]
    wq, w_scale = (torch.stack([part[i].view(torch.uint8) for part in parts]) for i in (0, 1))
    y = genai_ops.f4f4bf16_grouped_stacked(
        xq, wq, x_scale, w_scale, sizes, 1 / g if is_nv else None
    )
    assert_same(y, reference.bf16bf16bf16_grouped_stacked(x.to(BF16), w.to(BF16), sizes))
