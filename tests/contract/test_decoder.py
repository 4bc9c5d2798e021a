"""The ops of a fused decoder block give what the same layers do, step by step in torch."""

import pytest
import torch
from torch.nn import functional as F

from genai_ops.nn import ALL_RECIPES, QuantizedLinear
from genai_ops.ops.experts import ACTIVATIONS
from samples import decoder_weights
from support import BF16, FLOATS, LAYOUTS, assert_same, laid_out, name_of

ops = torch.ops.genai_ops
FORMS = [*ALL_RECIPES, "int4-a8", "static", "capped"]
on_each_cpu = pytest.mark.cpu_only


def layer(form, k, n, dtype, bias=False):
    floats = torch.nn.Linear(k, n, bias, dtype=dtype).requires_grad_(False)
    recipe = {"int4-a8": "int4", "static": "rowwise", "capped": "rowwise"}.get(form, form)
    made = QuantizedLinear.from_float(floats, recipe, "int8" if form == "int4-a8" else None)
    if form in ("static", "tensorwise"):
        made.input_scale = torch.rand(1) / 100 + 0.01
    made.input_scale_ub = torch.tensor([1.5]) if form == "capped" else None
    return made


def rms_norm(x, weight, epsilon):
    factor = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return weight * (x.float() * factor).to(x.dtype)


def signs(*shape, dtype):
    """Their mean square is exactly 1, in any order."""
    return (torch.randint(2, shape) * 2 - 1).to(dtype)


def assert_mostly_the_same(actual, expected):
    """A last bit of a norm or an exponential can change a code, and so all of a token's results."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    errors = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.median() <= torch.finfo(actual.dtype).eps * (1 if actual.itemsize == 2 else 16)
    assert errors.max() < 0.05


def heads_in_steps(x, norm, layers, size, head_norms, cos, sin):
    normalized = rms_norm(x, norm, 3.0)
    heads = [each(normalized).unflatten(-1, (-1, size)).transpose(1, 2) for each in layers]
    for i, weight in enumerate(head_norms):
        own = heads[i] if weight is None else rms_norm(heads[i], weight, 0.01)
        first, second = own.chunk(2, -1)
        heads[i] = own * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return tuple(heads)


@on_each_cpu
@pytest.mark.kernels("gemm", "quantize")
@pytest.mark.in_turn
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("form", FORMS)
def test_attention_inputs_have_the_same_bits(backend, form, dtype):
    layers = [layer(form, 160, n, dtype, bias=True) for n in (132, 44, 44)]
    norm = torch.randn(160).to(dtype)
    for batch, length, angles in ((1, 1, 1), (3, 7, 1), (2, 5, 2), (0, 4, 1)):
        x, (cos, sin) = signs(batch, length, 160, dtype=dtype), torch.randn(2, angles, length, 22)
        cos, sin = cos.to(dtype), sin.to(dtype)
        weights = decoder_weights(layers).values()
        found = ops._attention_inputs(x, norm, 3.0, *weights, 22, None, None, 0.0, cos, sin)
        assert_same(found, heads_in_steps(x, norm, layers, 22, (None, None), cos, sin))


@on_each_cpu
@pytest.mark.kernels("quantize")
@pytest.mark.parametrize("stored", LAYOUTS)
def test_head_norms_and_a_format_for_each_weight(backend, stored):
    layers = [layer(form, 96, 80, BF16) for form in ("rowwise", "int4-a8", "groupwise")]
    sizes = (2, 300, 96), (96,), (40,), (40,), (2, 300, 40), (2, 300, 40)
    x, norm, q_norm, k_norm, cos, sin = given = [torch.randn(each).to(BF16) for each in sizes]
    expected = heads_in_steps(x, norm, layers, 40, (q_norm, k_norm), cos, sin)
    x, norm, q_norm, k_norm, cos, sin = (laid_out(each, stored) for each in given)
    weights = decoder_weights(layers).values()
    found = ops._attention_inputs(x, norm, 3.0, *weights, 40, q_norm, k_norm, 0.01, cos, sin)
    for pair in zip(found, expected, strict=True):
        assert_mostly_the_same(*pair)


def check_block_output(form, dtype, rows, activation="silu", stored="contiguous"):
    sizes = (64, 96), (96, 160), (96, 160), (160, 96)
    output, gate, up, down = layers = [layer(form, *each, dtype, True) for each in sizes]
    x, attended, norm = (torch.randn(each).to(dtype) for each in ((rows, 96), (rows, 2, 32), 96))
    middle = x + output(attended.flatten(1))
    normalized = rms_norm(middle, norm, 0.1)
    expected = middle + down(ACTIVATIONS[activation](gate(normalized)) * up(normalized))

    def run(used, *tensors):
        tensors = (each if each is None else laid_out(each, stored) for each in tensors)
        return ops._block_output(*tensors, 0.1, *decoder_weights(used).values(), activation)

    assert_same(run(layers[:1], x, attended, None), middle)
    assert_mostly_the_same(whole := run(layers, x, attended, norm), expected)
    assert_same(run(layers[1:], middle, None, norm), whole)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert_same(run(layers, x, attended, norm), whole)


@on_each_cpu
@pytest.mark.kernels("gemm", "quantize")
@pytest.mark.in_turn
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("form", FORMS)
def test_block_output(backend, form, dtype):
    check_block_output(form, dtype, 27)


@on_each_cpu
@pytest.mark.kernels("quantize")
@pytest.mark.parametrize(("activation", "stored"), list(zip(ACTIVATIONS, LAYOUTS[1:], strict=True)))
def test_each_activation_over_several_chunks(backend, activation, stored):
    check_block_output("int8", BF16, 515, activation, stored)


def test_the_gate_rounds_as_torch_does():
    """With weights that pass each value through, the result is the residual plus the gate."""
    eye = torch.nn.Linear(64, 64, bias=False, dtype=BF16).requires_grad_(False)
    eye.weight.copy_(torch.eye(64))
    x, norm = signs(40, 64, dtype=BF16), (torch.randn(64) * 4).to(BF16)
    y = ops._block_output(x, None, norm, 0.0, *decoder_weights([eye] * 3).values(), "silu")
    assert_same(y, x + F.silu(x * norm) * (x * norm))


def attention_arguments():
    weights = decoder_weights([layer("int8", 8, 12, torch.float32)] * 3)
    angles = {"cos": torch.ones(1, 3, 4), "sin": torch.ones(1, 3, 4)}
    given = {"hidden_states": torch.ones(2, 3, 8), "norm": torch.ones(8), "epsilon": 0.0} | weights
    return given | {"head_size": 4, "q_norm": None, "k_norm": None, "head_epsilon": 0.0} | angles


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_states": torch.ones(3, 8)}, r"must be \[batch, length, K\]"),
        ({"hidden_states": torch.ones(2, 3, 9), "norm": None}, r"q_proj is \[12, 8\], but must"),
        ({"norm": torch.ones(7)}, r"norm has shape \[7\], but must be \[8\]"),
        ({"norm": torch.ones(8).half()}, "norm has dtype torch.float16"),
        ({"k_norm": torch.ones(5)}, r"k_norm has shape \[5\]"),
        ({"head_size": 3}, "head_size is 3, but must be even"),
        ({"head_size": 0}, "head_size is 0"),
        ({"cos": torch.ones(3, 3, 4)}, r"cos has shape \[3, 3, 4\]"),
        ({"sin": torch.ones(2, 3, 4)}, "sin has shape .* must match cos"),
        (
            {"head_size": 8, "cos": torch.ones(1, 3, 8), "sin": torch.ones(1, 3, 8)},
            "q_proj has 12 rows, which are no whole heads of 8",
        ),
        ({"sizes": [12, 8, 0]}, "must list 3 weights"),
        ({"sizes": [64, 8, 0] * 3}, "q_proj .* is not the packed form"),
        ({"sizes": [-1, 8, 0] * 3}, "must be from 0 to"),
        ({"forms": ["tensorwise", "rows"] * 3}, "recipe is 'tensorwise'"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"_attention_inputs: .*{message}"):
        ops._attention_inputs(**attention_arguments() | changes)


def test_weights_that_do_not_fit_each_other():
    x, wide = torch.ones(2, 8), layer("int8", 8, 12, torch.float32)
    with pytest.raises(ValueError, match=r"down_proj is \[12, 8\], but must be \[8, 12\]"):
        ops._block_output(x, None, x[0], 0.0, *decoder_weights([wide] * 3).values(), "silu")
    with pytest.raises(ValueError, match=r"attended has shape \[3, 8\], but must start as"):
        ops._block_output(x, torch.ones(3, 8), None, 0.0, *decoder_weights([wide]).values(), "")


def test_a_gpu_refuses_a_fused_block(simulator):
    with pytest.raises(ValueError, match="only the cpu back end runs a fused block"):
        ops._attention_inputs(**attention_arguments())
