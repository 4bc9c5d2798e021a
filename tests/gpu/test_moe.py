"""How a GPU runs `fused_moe`: its launches, its kernels, and indices that the host cannot see."""

import pytest
import torch
from experts import RECIPES, check_moe, layer_of, routed, weights_of

import genai_ops
from genai_ops import explain, fused_moe
from genai_ops._backends import use_kernel
from genai_ops.explaining.moe_calls import MOE_LAYERS
from genai_ops.weights.packing import pack
from simulated import last_blocks, units_run
from support import BF16, assert_same, guarded, integers

GPUS = ("gfx942", "gfx950", "sm_90a", "sm_80")
ON_TILES = ("rowwise", "groupwise", "int8", "weight-only", "bf16")


@pytest.fixture(params=GPUS)
def gpu(request, simulated_as):
    """Its architecture and its back end, with no launches on record."""
    units_run(backend := simulated_as(request.param))
    return request.param, backend


@pytest.mark.parametrize("op", MOE_LAYERS)
def test_six_launches_and_no_copy_at_any_size(gpu, op):
    for tokens in (1, 64, 4096):
        found = explain(op, (tokens, 768, 2048), gpu[0], groups=128)
        assert (found.launches, found.copies, found.warnings) == (6, 0, ())
        is_on_tiles = gpu[0] != "sm_80" and MOE_LAYERS[op][0] in ON_TILES
        own = "moe_short" if tokens < 4096 else None if is_on_tiles else "moe_tall"
        assert {step for step in found.steps if step.startswith("moe_")} == {own} - {None}


@pytest.mark.parametrize("recipe", ON_TILES)
def test_many_rows_run_on_the_librarys_tiles(gpu, recipe):
    """At a K of 512, CK's rowwise weights are preshuffled."""
    gate, up, down = (
        weights_of(recipe, 3, *shape, bias=True) for shape in ((128, 512), (128, 512), (144, 128))
    )
    x, chosen, weights = routed(60, 512, 3, 1)
    chosen[chosen == 1] = 2
    check_moe(x, (gate, up), down, chosen, weights)
    assert ("moe_gemm" in units_run(gpu[1])) == (gpu[0] == "sm_80")


@pytest.mark.parametrize("tiling", ["moe_short", "moe_tall"])
@pytest.mark.parametrize("recipe", ["bf16", "groupwise", "int8", "int4", "nvfp4", "mxfp8"])
def test_each_of_our_own_kernels_on_several_bands_and_steps(gpu, recipe, tiling):
    gate_up, down = layer_of(recipe, 2, 96, 160, bias=True)
    x, chosen, weights = routed(70, 160, 2, 1)
    chosen[3:] = 1
    with use_kernel(tiling):
        check_moe(guarded(x), gate_up, down, chosen, weights)


@pytest.mark.parametrize(
    ("recipe", "activations"), [RECIPES[0], ("groupwise", None), ("int4", "int8")]
)
def test_a_deep_k(gpu, recipe, activations):
    """Each thread of each kernel goes round its loop more than once."""
    gate_up, down = (
        weights_of(recipe, 2, 64, 2336, activations),
        weights_of(recipe, 2, 24, 32, activations),
    )
    x, chosen, weights = routed(2, 2336, 2, 1)
    check_moe(x, gate_up, down, chosen, weights)


@pytest.mark.parametrize("recipe", ["int4", "mxfp4", "mxfp8", "int8"])
def test_a_cpus_layout_is_read_in_place(gpu, recipe):
    with genai_ops.use_backend("cpu"):
        gate_up, down = layer_of(recipe, 2, 32, 96)
    x, chosen, weights = routed(3, 96, 2, 2)
    check_moe(x, gate_up, down, chosen, weights)
    for each in (gate_up, down) if recipe == "int8" else ():  # Wide panels are unpacked first.
        each.packed_weight, each._layout = pack(each.weight, "4x64"), "4x64"
    units_run(gpu[1])
    fused_moe(x, gate_up, down, chosen, weights)
    assert units_run(gpu[1]) == {"moe_gemm", "moe_rows"}
    check_moe(x, gate_up, down, chosen, weights)


def test_tokens_run_in_chunks_that_share_a_workspace(gpu):
    gate_up, down = integers(3, 32, 16, dtype=BF16), integers(3, 16, 16, dtype=BF16)
    given = (
        integers(35, 16, dtype=BF16),
        gate_up,
        down,
        torch.randint(3, (35, 5)),
        torch.ones(35, 5),
    )
    with use_kernel("moe_chunks"):
        actual = fused_moe(*given, activation="relu")
    assert last_blocks(gpu[1], "moe_rows") == 35 - 2 * 12  # One for each token of the last chunk.
    assert_same(actual, genai_ops.reference.fused_moe(*given, activation="relu"))
    assert explain("fused_moe", (2**17, 2048, 7168), gpu[0], groups=256).launches > 6


def test_the_launches_do_not_depend_on_the_routing(gpu, counts_hidden):
    """So a captured graph follows new indices."""
    gate_up, down = layer_of("mxfp4", 2, 32, 32)
    x, chosen, weights = routed(40, 32, 2, 1)
    records = []
    for indices in (chosen, chosen * 0):
        units_run(gpu[1])
        fused_moe(x, gate_up, down, indices, weights)
        records.append((last_blocks(gpu[1], "moe_gemm"), units_run(gpu[1])))
    assert records[0] == records[1]
    assert not genai_ops.counts_were_clamped("cpu")


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_bad_index_is_skipped_and_flagged(gpu, counts_hidden, bad):
    gate_up, down = layer_of("rowwise", 3, 16, 32)
    x, chosen, weights = routed(3, 32, 3, 2)
    weights[1, 0] = 0
    expected = fused_moe(x, gate_up, down, chosen, weights)
    chosen[1, 0], weights[1, 0] = bad, 1
    assert_same(fused_moe(x, gate_up, down, chosen, weights), expected)
    assert genai_ops.counts_were_clamped("cpu")
    with genai_ops.debug_mode(), pytest.raises(ValueError, match=rf"topk_ids\[1, 0\] is {bad}"):
        fused_moe(x, gate_up, down, chosen, weights)


@pytest.mark.parametrize("local", [[1], [0, 2, 99]], ids=["too few", "too many"])
def test_a_mask_that_miscounts_is_flagged(gpu, counts_hidden, local):
    gate_up, down = layer_of("bf16", 2, 16, 16)
    mask, chosen = torch.zeros(100, dtype=torch.int32), torch.tensor([[0, 1, 2, 99]])
    mask[local] = 1
    x, weights = torch.randn(1, 16), torch.ones(1, 4)
    actual = fused_moe(x, gate_up, down, chosen, weights, expert_mask=mask)
    assert genai_ops.counts_were_clamped("cpu")
    held = torch.arange(min(len(local), 2))[None]
    assert_same(actual, fused_moe(x, gate_up, down, held, torch.ones(held.shape)))
    with genai_ops.debug_mode(), pytest.raises(ValueError, match=f"marks {len(local)} experts"):
        fused_moe(x, gate_up, down, chosen, weights, expert_mask=mask)
