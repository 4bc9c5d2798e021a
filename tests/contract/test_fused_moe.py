"""`fused_moe` against its reference."""

import copy
import pickle

import pytest
import torch
from experts import RECIPES, check_moe, layer_of, routed, weights_of, with_int4_extras

import genai_ops
from genai_ops import fused_moe
from genai_ops.nn import ExpertWeights
from models import distance
from support import BF16, FLOATS, LAYOUTS, assert_same, integers, laid_out, name_of

pytestmark = pytest.mark.kernels("gemm", "quantize")


@pytest.mark.parametrize(("recipe", "activations"), RECIPES)
def test_every_format(backend, recipe, activations):
    inner, width = (96, 160) if recipe.startswith(("int4", "mx", "nv")) else (75, 141)
    gate_up, down = layer_of(recipe, 5, inner, width, activations, bias=True)
    x, chosen, weights = routed(7, width, 5, 2)
    y = check_moe(x, gate_up, down, chosen, weights)
    assert_same(fused_moe(x, gate_up, down, chosen, weights), y)


@pytest.mark.in_turn
@pytest.mark.parametrize(("recipe", "activations"), RECIPES)
def test_many_rows_for_each_expert(backend, recipe, activations):
    gate, up, down = (
        weights_of(recipe, 3, *shape, activations, bias=True)
        for shape in ((160, 256), (160, 256), (256, 160))
    )
    x, chosen, weights = routed(70, 256, 3, 1)
    chosen[:] = 2
    chosen[::7] = 0
    check_moe(x, (gate, up), down, chosen, weights)


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        *(
            {"activation": name}
            for name in ("silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu")
        ),
        {"activation": "swiglu", "alpha": 0.5, "limit": 3},
        {"limit": 2.0},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_an_activation_over_its_whole_range(backend, options, has_gate):
    """The weights pass the gate's bias on unchanged, so each result is one value of it."""
    sizes = torch.cat([torch.logspace(-3, 2.2, 46), torch.tensor([0, 1e15])])
    gate = torch.cat([sizes, -sizes]).to(BF16)
    bias = torch.cat([gate, torch.randn(96).to(BF16) * 5][: 1 + has_gate])[None]
    gate_up, down = torch.zeros(1, bias.shape[1], 8, dtype=BF16), torch.eye(96, dtype=BF16)[None]
    given = torch.ones(1, 8), gate_up, down, torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    actual = fused_moe(*given, gate_up_bias=bias, **options)
    expected = genai_ops.reference.fused_moe(*given, gate_up_bias=bias, **options)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("weights_first", [False, True])
def test_integers_give_the_exact_result(backend, dtype, weights_first):
    gate_up, down = integers(3, 8, 5, dtype=BF16), integers(3, 6, 4, dtype=BF16)
    x, chosen = integers(2, 3, 5, dtype=dtype), torch.randint(3, (2, 3, 4))
    weights = (2.0 ** torch.randint(-3, 0, (2, 3, 4))).to(dtype)
    options = {"activation": "relu", "weights_first": weights_first}
    options |= {
        "gate_up_bias": integers(3, 8, dtype=dtype),
        "down_bias": integers(3, 6, dtype=BF16),
    }
    given = x, gate_up, down, chosen, weights
    assert_same(fused_moe(*given, **options), genai_ops.reference.fused_moe(*given, **options))


@pytest.mark.in_turn
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(backend, layout):
    given = [
        integers(3, 5, dtype=BF16),
        integers(2, 8, 5, dtype=BF16),
        integers(2, 5, 4, dtype=BF16),
    ]
    given += [torch.randint(2, (3, 2)), torch.rand(3, 2)]
    bias = integers(2, 5, dtype=BF16)
    actual = fused_moe(
        *(laid_out(each, layout) for each in given), down_bias=laid_out(bias, layout)
    )
    assert_same(actual, fused_moe(*given, down_bias=bias))


def test_interleaved_rows_need_no_copy(backend):
    (gate_up, down), bias = layer_of("bf16", 3, 24, 40), torch.randn(3, 48)
    pair, biases = ((each[:, ::2], each[:, 1::2]) for each in (gate_up, bias))
    x, chosen, weights = routed(5, 40, 3, 2)
    check_moe(x, pair, down, chosen, weights, gate_up_bias=biases, activation="swiglu")


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "inner", "width"),
    [
        (0, 3, 2, 16, 16),
        (3, 2, 0, 16, 16),
        (2, 1, 1, 1, 1),
        (2, 2, 5, 0, 16),
        (2, 2, 1, 16, 0),
        (3, 300, 70, 4, 4),
    ],
    ids=str,
)
@pytest.mark.parametrize("recipe", ["rowwise", "bf16"])
@pytest.mark.in_turn
def test_any_sizes(backend, recipe, tokens, experts, top_k, inner, width):
    gate_up, down = layer_of(recipe, experts, inner, width, bias=True)
    x, _, weights = routed(tokens, width, experts, top_k)
    check_moe(x, gate_up, down, torch.randint(experts, (tokens, top_k)), weights)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64], ids=name_of)
def test_the_shares_of_a_mask_add_up(backend, dtype):
    gate_up, down = integers(5, 8, 6, dtype=BF16), integers(5, 6, 4, dtype=BF16)
    x, chosen = integers(9, 6, dtype=torch.float32), torch.randint(5, (9, 2))
    weights, total = torch.ones(9, 2), 0
    for local in ([0, 3, 4], [1], [2], []):
        mask = torch.zeros(5, dtype=dtype)
        mask[local] = 1
        options = {"expert_mask": mask, "activation": "relu"}
        share = fused_moe(x, gate_up[local], down[local], chosen, weights, **options)
        assert_same(fused_moe(x, gate_up, down, chosen, weights, **options), share)
        total = total + share
    assert_same(total, fused_moe(x, gate_up, down, chosen, weights, activation="relu"))


@pytest.mark.in_turn
@pytest.mark.parametrize("tokens", [6, 80])
@pytest.mark.parametrize("recipe", ["rowwise", "groupwise", "int8"])
def test_fixed_scales_and_caps(backend, recipe, tokens):
    gate, up, down = (weights_of(recipe, 2, *shape) for shape in ((48, 144), (48, 144), (144, 48)))
    unit = 1 / (127 if recipe == "int8" else 448)
    gate.input_scale, down.input_scale = ((torch.rand(2, 1) + 1) * unit for _ in range(2))
    up.input_scale_ub = torch.tensor([1.5])
    x, chosen, weights = routed(tokens, 144, 2, 1)
    check_moe(x, (gate, up), down, chosen, weights)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_zero_points_and_orders_of_some_experts(backend, activations):
    gate, up, down = (
        with_int4_extras(3, *shape, activations) for shape in ((64, 128), (64, 128), (128, 64))
    )
    x, chosen, weights = routed(6, 128, 3, 2)
    check_moe(x, (gate, up), down, chosen, weights)


def test_projections_in_different_formats(backend):
    gate_up, down = weights_of("mxfp4", 3, 64, 96), weights_of("rowwise", 3, 96, 32)
    x, chosen, weights = routed(4, 96, 3, 2)
    check_moe(x, gate_up, down, chosen, weights)


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8", "bf16"])
def test_a_nan_reaches_only_its_own_tokens(backend, recipe):
    gate_up, down = layer_of(recipe, 3, 32, 32)
    x, chosen, weights = routed(4, 32, 3, 1)
    x[2, 5] = torch.nan
    y = fused_moe(x, gate_up, down, chosen, weights)
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.host_memory
@pytest.mark.parametrize("recipe", ["rowwise", "groupwise", "int4", "mxfp8"])
@pytest.mark.in_turn
def test_a_weight_packed_for_another_back_end(backend, recipe):
    x, chosen, weights = routed(3, 512, 2, 2)
    for other in {"cpu", "ck-sim-gfx942"} & set(genai_ops.backends()):
        with genai_ops.use_backend(other):
            gate_up, down = layer_of(recipe, 2, 32, 512)
        check_moe(x, gate_up, down, chosen, weights)


@pytest.mark.parametrize(("recipe", "activations"), [("rowwise", None), ("int4", "int8")])
def test_chunks_and_threads_change_nothing(recipe, activations):
    """A chunk has at most 8,192 tokens, and a batch 512 rows."""
    gate_up, down = layer_of(recipe, 7, 32, 64, activations)
    x, chosen, weights = routed(9000, 64, 7, 2)
    torch.set_num_threads(1)
    y = check_moe(x, gate_up, down, chosen, weights)
    torch.set_num_threads(3)
    assert_same(fused_moe(x, gate_up, down, chosen, weights), y)


@pytest.mark.parametrize(("recipe", "activations"), RECIPES[1:])
def test_expert_weights_are_saved_whole(recipe, activations):
    held, other = (weights_of(recipe, 3, 40, 64, activations, bias=True) for _ in range(2))
    if recipe == "int4":
        held = with_int4_extras(3, 40, 64, activations)
        other.bias = None
    other.load_state_dict(held.state_dict())
    for each in (
        other,
        copy.deepcopy(held),
        pickle.loads(pickle.dumps(held)),
        copy.deepcopy(held).half(),
    ):
        assert_same(each.dequantize(), held.dequantize())
        assert each.activations == activations
    assert all(len(each) == 3 for each in held.state_dict().values())


@pytest.mark.parametrize("recipe", ["rowwise", "groupwise", "int8", "nvfp4"])
def test_gradients_are_those_of_the_float_layer(recipe):
    gate_up, down = layer_of(recipe, 3, 32, 64)
    x, chosen, weights = routed(6, 64, 4, 2)
    bias, given = torch.randn(3, 64), torch.randn(6, 64)
    inputs = [each.float().requires_grad_() for each in (x, weights, bias)]
    mask = torch.tensor([1, 0, 1, 1])
    y = fused_moe(inputs[0], gate_up, down, chosen, inputs[1], down_bias=bias, expert_mask=mask)
    own = (mask.cumsum(0) - 1)[chosen]
    gate, up = torch.einsum("td,tknd->tkn", inputs[0], gate_up.dequantize()[own]).chunk(2, -1)
    results = torch.einsum(
        "tki,tkdi->tkd", torch.nn.functional.silu(gate) * up, down.dequantize()[own]
    )
    expected = ((results + bias[own]) * (inputs[1] * mask[chosen])[..., None]).sum(1)
    pairs = (torch.autograd.grad(each, inputs, given) for each in (y, expected))
    assert max(map(distance, *pairs)) < 0.08


@pytest.mark.slow_when_sanitized
def test_it_compiles_and_exports_with_any_count_of_tokens():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.down = layer_of("int4", 3, 32, 32, bias=True)

        def forward(self, x, chosen, weights):
            return fused_moe(x, self.gate_up, self.down, chosen, weights, activation="swiglu")

    block, tokens = Block(), {0: torch.export.Dim("tokens")}
    program = torch.export.export(block, routed(5, 32, 3, 2), dynamic_shapes=[tokens] * 3).module()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    x, chosen, weights = routed(9, 32, 3, 2)
    assert_same(program(x, chosen, weights), block(x, chosen, weights))
    x.requires_grad_()
    ours, theirs = (each(x, chosen, weights) for each in (compiled, block))
    assert_same(ours, theirs)
    assert_same(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))


def _good():
    gate_up, down = layer_of("bf16", 3, 4, 8)
    x, chosen, weights = routed(2, 8, 3, 2)
    return {"x": x, "gate_up": gate_up, "down": down, "topk_ids": chosen, "topk_weights": weights}


def _stack(*shape):
    return torch.ones(shape, dtype=BF16, device="cpu")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            {"topk_ids": torch.tensor([[0, 1], [3, 1]])},
            r"topk_ids\[1, 0\] is 3, but there are 3 experts",
        ),
        ({"topk_ids": torch.tensor([[0, -1], [1, 1]])}, r"topk_ids\[0, 1\] is -1"),
        ({"topk_ids": torch.zeros(3, 2, dtype=torch.int32)}, r"x \[2, 8\] needs \[2, top_k\]"),
        ({"topk_ids": torch.zeros(2, 2)}, "topk_ids has dtype torch.float32"),
        ({"topk_weights": torch.ones(2, 3)}, r"topk_weights has shape \[2, 3\], but must match"),
        ({"topk_weights": None}, "topk_weights"),
        ({"x": torch.ones(2, 7)}, r"x has shape \[2, 7\], but the experts need \[..., 8\]"),
        ({"gate_up": _stack(3, 8, 8).half()}, "gate_up has dtype torch.float16, but must be"),
        ({"gate_up": _stack(8, 8)}, r"gate_up has shape \[8, 8\], but must be \[E, N, K\]"),
        (
            {"gate_up": _stack(3, 6, 8)},
            "gate_up has 6 rows for each expert, but down has 4 columns",
        ),
        ({"gate_up": (_stack(3, 4, 8), _stack(3, 5, 8))}, "gate and up must share their size"),
        ({"gate_up": [_stack(3, 4, 8)]}, r"it must be \(gate, up\)"),
        ({"down": _stack(2, 8, 4)}, "down has 2 experts, but the weight before it has 3"),
        ({"down": "int4"}, "down must be a tensor or an ExpertWeights, not str"),
        ({"down_bias": torch.ones(8)}, r"down_bias has shape \[8\], but must be \[3, 8\]"),
        ({"activation": "tanh"}, "activation is 'tanh', but must be one of silu, "),
        ({"alpha": 2.0}, "only the activation 'swiglu' has one"),
        ({"limit": -1.0}, "limit is -1.0, but must be above 0"),
        (
            {"expert_mask": torch.ones(5, dtype=torch.bool)},
            "marks 5 experts as local, but the weights hold 3",
        ),
    ],
)
def test_a_bad_argument_is_named(changed, message):
    with pytest.raises((TypeError, ValueError), match=f"fused_moe: .*{message}"):
        fused_moe(**_good() | changed)


def test_bad_weights_are_refused_as_they_are_quantized():
    for weight, recipe, message in (
        (torch.ones(4, 32), "int4", r"must be \[E, N, K\]"),
        (torch.ones(2, 4, 24), "int4", "needs a multiple of 32"),
        (torch.full((2, 4, 32), torch.inf), "rowwise", "holds NaN or infinity"),
    ):
        with pytest.raises(ValueError, match=f"ExpertWeights.from_float: .*{message}"):
            ExpertWeights.from_float(weight, recipe)
    layers = [genai_ops.nn.QuantizedLinear(32, 4, recipe=each) for each in ("int4", "mxfp4")]
    with pytest.raises(ValueError, match="expert 1 has another scheme"):
        ExpertWeights.from_layers(layers)
