"""Every back end packs and unpacks every layout, to the bytes that exported programs hold."""

import pytest
import torch
import torch.nn.functional as F

import genai_ops
from support import E4M3, LAYOUTS, assert_same, laid_out, name_of

pack, unpack = torch.ops.genai_ops._pack_weight, torch.ops.genai_ops._unpack_weight
pytestmark = pytest.mark.best_cpu_only


def by_torch(codes, layout):
    n, k = codes.shape
    if layout == "rows-fnuz":
        codes, _ = genai_ops.to_fnuz(codes, torch.ones(1))
    data = codes.view(torch.uint8)
    if layout != "4x64":
        return F.pad(data, (0, -k % 16)).view(codes.dtype)
    tiles = F.pad(data, (0, -k % 64, 0, -n % 4)).view(-(-n // 4), 4, -(-k // 64), 64)
    return tiles.transpose(1, 2).contiguous().view(codes.dtype)


@pytest.mark.parametrize("layout", ["4x64", "rows", "rows-fnuz"])
@pytest.mark.parametrize("shape", [(1, 1), (7, 200), (8, 128), (0, 5), (5, 0)], ids=name_of)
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
