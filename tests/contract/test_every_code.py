"""Every code of each 4-bit and MX format multiplies exactly.

One operand holds the codes. Each row of the other has one element that is not zero.
"""

import pytest
import torch

import genai_ops
from genai_ops import reference
from genai_ops.nn import QuantizedLinear
from low_bit import E2M1, E8M0, INT4, KINDS, decoded, dense_call, grouped_by_rows, int4_operands
from support import BF16, E4M3, FP8, all_codes, assert_same

pytestmark = [pytest.mark.kernels("gemm"), pytest.mark.parametrize("m", [4, 65])]

BLOCKS = 4
FINITE_E4M3 = [code for code in range(256) if code % 128 != 127]
# The e8m0 scales under which every code is in bf16's normal range.
FP4_SCALES, FP8_SCALES = range(2, 253), range(10, 247)


def spread(values, block):
    return values.repeat_interleave(block, -1)


def every_pair(codes, scales, block):
    """Codes [N, K] and scales [N, BLOCKS]. Each code is in each column of each scale's block."""
    codes, scales = torch.tensor(list(codes), dtype=torch.uint8), torch.tensor(list(scales))
    n = torch.arange(len(codes) * -(-len(scales) // BLOCKS))[:, None]
    return (
        codes[(n + torch.arange(BLOCKS * block)) % len(codes)],
        scales[(n // len(codes) * BLOCKS + torch.arange(BLOCKS)) % len(scales)],
    )


def picking(m, block):
    """[M, K] of zeros, with a one in each row. Four rows reach every block."""
    rows = torch.arange(m)
    columns = rows % BLOCKS * block + (rows * 5 + rows // block) % block
    return torch.eye(BLOCKS * block)[columns]


def packed(codes):
    return reference.pack_int4(codes)


def weight_tables(kind):
    """Codes as they are stored, plain scales, and the values of both together."""
    _, is_fp4, block = KINDS[kind]
    if kind == "nvfp4":
        cases = [(range(16), FINITE_E4M3)]
    elif is_fp4:
        cases = [(range(16), FP4_SCALES)]
    else:
        cases = [(FINITE_E4M3, (10, 120, 127, 246)), ((0x01, 0x7E, 0xBB, 0x87), FP8_SCALES)]
    codes, scale = map(torch.cat, zip(*(every_pair(*case, block) for case in cases), strict=True))
    values = decoded(codes, E2M1 if is_fp4 else E4M3)
    values *= spread(decoded(scale, E4M3 if kind == "nvfp4" else E8M0), block)
    scale = scale.to(torch.uint8).view(E4M3 if kind == "nvfp4" else torch.uint8)
    return packed(codes) if is_fp4 else codes.view(E4M3), scale, values


def encoded(ones, kind, is_w):
    """A matrix of zeros and ones as an operand, with scales of one."""
    codes = packed((2 * ones).to(torch.uint8)) if KINDS[kind][is_w] else ones.to(E4M3)
    shape = len(ones), ones.shape[1] // KINDS[kind][2]
    if kind == "nvfp4":
        return codes, torch.ones(shape).to(E4M3)
    return codes, torch.full(shape, 127, dtype=torch.uint8)


def multiply(kind, xq, x_scale, wq, w_scale):
    scales = reference.to_blocked(x_scale), reference.to_blocked(w_scale)
    if kind == "mxfp8":
        ends = torch.tensor([len(xq)], dtype=torch.int32)
        return genai_ops.mx8mx8bf16_grouped_mm(xq, wq[None].mT, *scales, ends)
    if kind == "mx8mx4":
        return genai_ops.mx8mx4bf16(xq, wq, *scales)
    global_scale = torch.ones(1) if kind == "nvfp4" else None
    return genai_ops.f4f4bf16(xq, wq, *scales, None, global_scale, KINDS[kind][2])


def assert_exactly(y, expected):
    assert_same(y.double(), expected)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "mxfp8"])
def test_a_microscaled_weight(backend, kind, m):
    wq, w_scale, values = weight_tables(kind)
    x = picking(m, KINDS[kind][2])
    assert_exactly(multiply(kind, *encoded(x, kind, False), wq, w_scale), x.double() @ values.T)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "mx8mx4"])
def test_a_microscaled_input(backend, kind, m):
    """Many rows have room for every scale, and a few for some from all over the range."""
    is_fp4, _, block = KINDS[kind]
    every = FINITE_E4M3 if kind == "nvfp4" else FP4_SCALES if is_fp4 else FP8_SCALES
    scale = torch.tensor(every)[torch.linspace(0, len(every) - 1, m * BLOCKS).long()].view(m, -1)
    codes = torch.tensor(range(16) if is_fp4 else FINITE_E4M3, dtype=torch.uint8)
    codes = codes[torch.arange(m * BLOCKS * block) % len(codes)].view(m, -1)
    values = decoded(codes, E2M1 if is_fp4 else E4M3)
    values *= spread(decoded(scale, E4M3 if kind == "nvfp4" else E8M0), block)
    xq, w = packed(codes) if is_fp4 else codes.view(E4M3), torch.eye(BLOCKS * block)
    assert_exactly(multiply(kind, xq, scale.to(torch.uint8), *encoded(w, kind, True)), values)


def int4_table(block):
    """Codes; bf16 scales from all over the range; every zero point; and their values."""
    codes, index = every_pair(range(16), range(64), block)
    scale = 2.0 ** torch.tensor([-110, -1, 0, 110])[index // 16] * (1 + index % 8 / 8)
    scale, zero_point = scale * (1 - 2 * (index % 3 == 0)), index % 16 - 8
    values = (decoded(codes, INT4) - spread(zero_point, block)) * spread(scale, block)
    return packed(codes), scale.to(BF16), zero_point.to(torch.int8), values


@pytest.mark.parametrize("op", ["bf16i4bf16_rowwise", "bf16i4bf16_shuffled", "f8i4bf16_rowwise"])
def test_int4_with_every_zero_point(backend, op, m):
    wq, scale, zero_point, values = int4_table(32)
    x, scale, zero = picking(m, 32), scale.T.contiguous(), (-zero_point * scale).T.contiguous()
    if op == "bf16i4bf16_shuffled":
        wq, scale = genai_ops.preshuffle_i4(wq, scale)
    operands = (x.to(E4M3), wq, torch.ones(m)) if op.startswith("f8") else (x.to(BF16), wq)
    assert_exactly(getattr(genai_ops, op)(*operands, scale, zero), x.double() @ values.T)


def test_int4_under_every_fp8_scale(backend, m):
    codes, scale = every_pair(range(16), range(127), 32)
    products = (decoded(codes, INT4) * spread(decoded(scale, E4M3), 32)).clamp(-448, 448)
    values = products.float().to(E4M3).double()
    wq, table = genai_ops.preshuffle_i4(packed(codes), scale.T.to(torch.uint8).view(E4M3))
    x = picking(m, 32)
    y = genai_ops.f8i4bf16_shuffled(x.to(E4M3), wq, torch.ones(m), torch.ones(len(wq)), table)
    assert_exactly(y, x.double() @ values.T)


@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.in_turn
def test_an_fp8_input_by_int4(backend, dtype, m):
    finite = all_codes(dtype).float().nan_to_num(0, 0, 0)
    xq = finite[torch.arange(m * 64) % 256].view(m, 64).to(dtype)
    wq, ones = packed(torch.eye(64, dtype=torch.int8)), torch.ones(1, 64)
    assert_exactly(genai_ops.f8i4bf16_rowwise(xq, wq, torch.ones(m), ones, 0 * ones), xq.double())


def layer_holding(recipe, activations, codes, scale, **others):
    k = codes.shape[1] * (1 if recipe == "mxfp8" else 2)
    layer = QuantizedLinear(k, len(codes), False, recipe=recipe, activations=activations)
    if recipe == "nvfp4":
        others["weight_global_scale"] = torch.ones(1)
    layer.load_state_dict({"weight": codes, "weight_scale": scale, **others})
    return layer


every_layer = pytest.mark.parametrize(
    ("recipe", "activations"),
    [("mxfp8", None), *((r, a) for r in ("int4", "mxfp4", "nvfp4") for a in (None, "int8"))],
)


@every_layer
def test_a_layer(backend, recipe, activations, m):
    if recipe == "int4":
        codes, scale, zero_point, values = int4_table(32)
        layer = layer_holding(recipe, activations, codes, scale, weight_zero_point=zero_point)
    else:
        codes, scale, values = weight_tables(recipe)
        layer = layer_holding(recipe, activations, codes, scale)
    # 127 is the one value whose int8 scale is exact. It takes the largest weights past fp32.
    x = picking(m, layer.block_size[1]) * (127 if activations else 1)
    assert_same(layer(x), (x.double() @ values.T).float())


def assert_nan_only_in(y, rows=(), columns=()):
    expected = torch.zeros(y.shape, dtype=torch.bool)
    expected[list(rows)], expected[:, list(columns)] = True, True
    assert torch.equal(y.isnan(), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.in_turn
def test_a_nan_reaches_its_own_row_or_column(backend, kind, m):
    if kind == "mxfp8":
        op, arguments = "mx8mx8bf16_grouped_mm", grouped_by_rows(kind, [m], 20, 64)
        arguments["WQ"].view(torch.uint8)[0, 40, 7] = 0xFF
    else:
        op, arguments = dense_call(kind, m, 20, 64)
    if arguments["XQ"].dtype == E4M3:
        arguments["XQ"].view(torch.uint8)[3, 5] = 0x7F
    for name, row in (("x_scale", 1), ("w_scale", 17)):  # In the second block.
        arguments[name].view(torch.uint8).view(-1)[16 * row + 1] = 0xFF
    rows, columns = [1, 3] if "mx8" in op else [1], [17, 7] if kind == "mxfp8" else [17]
    assert_nan_only_in(getattr(genai_ops, op)(**arguments), rows, columns)


@pytest.mark.in_turn
def test_a_nan_in_an_int4_gemm(backend, m):
    x, wq, scale, zero = int4_operands("bf16i4bf16_rowwise", m, 20, 64, 32)
    x[2, 33] = scale[1, 4] = zero[0, 19] = torch.nan
    assert_nan_only_in(genai_ops.bf16i4bf16_rowwise(x, wq, scale, zero), [2], [4, 19])


@every_layer
@pytest.mark.in_turn
def test_a_nan_in_a_layer(backend, recipe, activations, m):
    state = QuantizedLinear.from_float(torch.nn.Linear(64, 20), recipe).state_dict()
    codes, scale, x = state["weight"], state["weight_scale"], torch.randn(m, 64)
    scale.view(torch.uint8)[17, -2:], x[2, 33] = 0xFF, torch.nan
    if recipe == "mxfp8":
        codes.view(torch.uint8)[7, 40] = 0x7F
    y = layer_holding(recipe, activations, codes, scale)(x)
    assert_nan_only_in(y, [2], [17, 7] if recipe == "mxfp8" else [17])
