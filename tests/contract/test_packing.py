"""Every back end packs and unpacks every layout, to the bytes that exported programs hold."""

import pytest
import torch
import torch.nn.functional as F

import genai_ops
from genai_ops.nn import QuantizedLinear
from support import E4M3, LAYOUTS, assert_same, integers, laid_out, name_of

pack, unpack = torch.ops.genai_ops._pack_weight, torch.ops.genai_ops._unpack_weight
pytestmark = pytest.mark.best_cpu_only


def by_torch(codes, layout):
    n, k = codes.shape
    if layout == "rows-fnuz":
        codes, _ = genai_ops.to_fnuz(codes, torch.ones(1))
    data = codes.view(torch.uint8)
    if "x" not in layout:
        return F.pad(data, (0, -k % 16)).view(codes.dtype)
    rows, depth = map(int, layout.split("x"))
    tiles = data.new_zeros(-(-n // rows), rows, -(-k // depth), depth)
    tiles.flatten(2).flatten(0, 1)[:n, :k] = data
    return tiles.transpose(1, 2).contiguous().view(codes.dtype)


@pytest.mark.parametrize("layout", ["4x64", "32x2", "32x4", "rows", "rows-fnuz"])
@pytest.mark.parametrize(
    "shape", [(1, 1), (7, 200), (33, 7), (8, 128), (0, 5), (5, 0)], ids=name_of
)
def test_every_code_makes_the_round_trip(backend, layout, shape):
    codes = torch.arange(shape[0] * shape[1]).to(torch.uint8).view(shape).view(E4M3)
    for stored in LAYOUTS:
        assert_same(pack(laid_out(codes, stored), layout), by_torch(codes, layout))
    packed = laid_out(by_torch(codes, layout), "guarded")
    assert_same(unpack(packed, layout, *shape).float(), codes.float())


@pytest.mark.parametrize("layout", ["preshuffled", "preshuffled-fnuz"])
def test_a_layers_preshuffle_is_ck_preshuffles(backend, layout):
    codes = torch.arange(21 * 128).to(torch.uint8).view(21, 128).view(E4M3)
    rows = by_torch(codes, layout.replace("preshuffled", "rows"))
    padded = F.pad(rows.view(torch.uint8), (0, 0, 0, 11)).view(rows.dtype)
    packed = pack(codes, layout)
    assert_same(packed.view(32, 128), genai_ops.ck_preshuffle(padded))
    assert_same(unpack(packed, layout, 21, 128).float(), codes.float())
    with pytest.raises(
        ValueError, match=f"K is 100, but the layout {layout} needs a multiple of 64"
    ):
        pack(codes[:, :100], layout)


@pytest.mark.parametrize(
    ("layout", "n", "message"),
    [
        ("8x8", 4, "layout is '8x8', but must be one of 4x64, rows, rows-fnuz"),
        ("4x64", 5, r"is not the packed form of \[5, 64\]"),
        ("4x64", -1, r"is not the packed form of \[-1, 64\]"),
        ("rows", 4, "is not the packed form"),
    ],
)
def test_a_buffer_that_does_not_fit(backend, layout, n, message):
    with pytest.raises(ValueError, match=message):
        unpack(torch.zeros(1, 1, 4, 64).to(E4M3), layout, n, 64)


@pytest.mark.parametrize("layout", ["4x64", "32x2", "32x4", "rows"])
@pytest.mark.parametrize("recipe", ["rowwise", "int8"])
def test_every_back_end_multiplies_every_layout(backend, layout, recipe):
    layer, x = QuantizedLinear.from_float(torch.nn.Linear(70, 37), recipe), integers(5, 70).float()
    given = pack(layer.weight, layout), layer.weight_scale, layer.bias, 37, 70, recipe, layout
    torch.testing.assert_close(torch.ops.genai_ops._quantized_linear(x, *given), layer(x))


def test_a_large_weight_in_another_cpus_layout_earns_a_warning():
    weight, x = pack(integers(1024, 1024), "32x4"), torch.ones(1, 1024)
    given = weight, torch.ones(1024, 1), None, 1024, 1024, "rowwise", "32x4"
    with pytest.warns(match="laid out for another back end"):
        torch.ops.genai_ops._quantized_linear(x, *given)
