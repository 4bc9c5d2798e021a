"""A quantized linear layer behaves as a torch module should."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from genai_ops import default_fp8, reference
from genai_ops.nn import ALL_RECIPES, Fp8Linear, QuantizedLinear
from genai_ops.nn.linear import linear_type
from genai_ops.reference.linear import rounded
from genai_ops.weights.recipes import FORMATS, RECIPES
from support import E4M3, assert_same, assert_within_rounding


@pytest.fixture(params=ALL_RECIPES)
def layer(request):
    linear = nn.Linear(160 if FORMATS[request.param].is_mixed else 70, 9)
    return linear_type(request.param).from_float(linear, request.param)


@pytest.fixture
def x(layer):
    return torch.randn(3, layer.in_features)


@pytest.mark.parametrize("name", ["input_scale", "input_scale_ub"])
def test_a_weight_only_layer_with_an_input_scale_runs_as_a_rowwise_one(name):
    linear, x = nn.Linear(70, 9), torch.randn(3, 70)
    weight_only, rowwise = (
        Fp8Linear.from_float(linear, each) for each in ("weight-only", "rowwise")
    )
    for each in (weight_only, rowwise):
        setattr(each, name, torch.tensor([0.5]))
    assert_same(weight_only(x), rowwise(x))


def test_state_dict_is_plain():
    linear = nn.Linear(70, 9)
    state = Fp8Linear.from_float(linear).state_dict()
    weight, scale = reference.quantize_fp8_row(linear.weight.detach())
    assert set(state) == {"weight", "weight_scale", "bias"}
    assert_same(state["weight"], weight)
    assert_same(state["weight_scale"], scale[:, None])
    assert_same(state["bias"], linear.bias.detach())


# contract/test_mixed_linear.py has the others.
@pytest.mark.parametrize("recipe", [each for each in ALL_RECIPES if not FORMATS[each].is_mixed])
@pytest.mark.parametrize("extra", [{}, {"input_scale_ub": torch.tensor(1e30)}], ids=str)
def test_every_recipe_matches_the_reference_of_its_row(backend, recipe, extra):
    linear, x = nn.Linear(300, 150).requires_grad_(False), torch.randn(2, 3, 300)
    layer = QuantizedLinear.from_float(linear, recipe)
    # A cap that nothing reaches takes the way that quantizes in Python, to the device's own FP8.
    layer.load_state_dict(layer.state_dict() | extra, strict=False)
    assert layer.weight.dtype == FORMATS[recipe].element
    x_values, w_values = rounded(x, recipe, is_input=True), rounded(linear.weight, recipe)
    as_run = rounded(x, recipe, is_input=True, fp8=default_fp8() if extra else None)
    assert_within_rounding(layer(x), as_run, w_values, bias=linear.bias)
    expected = reference.quantized_linear(x, linear.weight, linear.bias, recipe)
    assert_within_rounding(expected, x_values, w_values, bias=linear.bias)


@pytest.mark.parametrize("recipe", [each for each in ALL_RECIPES if FORMATS[each].quantizes_input])
def test_a_fixed_input_scale_saturates(recipe):
    layer, dtype = QuantizedLinear(2, 1, bias=False, recipe=recipe), FORMATS[recipe].element
    state = {"weight": torch.ones(1, 2).to(dtype), "input_scale": torch.tensor(0.5)}
    layer.load_state_dict(layer.state_dict() | state)
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    assert layer(torch.tensor([-1e6, 3.0])).item() == 3 - largest / 2


def test_a_layer_is_built_and_read_without_data(layer):
    expected = (*layer.named_buffers(), ("weight", layer.weight))
    with FakeTensorMode():
        fake = QuantizedLinear.from_float(
            nn.Linear(layer.in_features, 9, device="meta"), layer.recipe
        )
        built = QuantizedLinear(layer.in_features, 9, recipe=layer.recipe)
        for each in (fake, built):
            for name, real in expected:
                assert (getattr(each, name).shape, getattr(each, name).dtype) == (
                    real.shape,
                    real.dtype,
                )


def test_compiled_code_reads_the_weight_and_takes_other_blocks():
    layer = Fp8Linear(128, 8, recipe="groupwise", block_size=(4, 64))
    layer.load_state_dict(layer.state_dict() | {"weight": torch.randn(8, 128).to(E4M3)})

    def call(x):
        return layer(x) + layer.weight.float().sum()

    x = torch.randn(3, 128)
    assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(x), call(x))


def test_the_weight_is_held_once():
    layer = Fp8Linear.from_float(nn.Linear(256, 128, bias=False))
    layer(torch.randn(40, 256))
    held = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == 128 * 256 + 128 * 4


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_state_dict_round_trip(layer, x, device):
    fresh = nn.Sequential(QuantizedLinear(layer.in_features, 9, device=device, recipe=layer.recipe))
    state = through_torch_save(nn.Sequential(layer).state_dict(), weights_only=True)
    fresh.load_state_dict(state, assign=device == "meta")
    assert_same(fresh(x), layer(x))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: through_torch_save(layer, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_copies(layer, x, duplicate):
    expected, twin = layer(x), duplicate(layer)
    assert twin.packed_weight.data_ptr() != layer.packed_weight.data_ptr()
    assert_same(twin(x), expected)
    assert_same(layer(x), expected)


def test_a_pickle_holds_the_plain_weight(layer):
    assert bytes(layer.weight.view(torch.uint8).flatten().tolist()) in pickle.dumps(layer)


@pytest.mark.parametrize(
    "move",
    [
        lambda layer: layer.to(torch.bfloat16),
        lambda layer: layer.half(),
        lambda layer: layer.to("cpu", torch.float32),
        lambda layer: layer.type(torch.float16),
        lambda layer: layer.to(memory_format=torch.channels_last),
        lambda layer: layer.share_memory(),
    ],
)
def test_casts_leave_the_quantized_values_alone(layer, x, move):
    before = copy.deepcopy(layer.state_dict())
    assert move(layer) is layer
    assert_same(layer.weight, before["weight"])
    assert_same(layer.weight_scale, before["weight_scale"])
    assert layer(x.to(layer.bias.dtype)).dtype == layer.bias.dtype


def test_moving_between_devices(layer, x):
    state, expected = copy.deepcopy(layer.state_dict()), layer(x)
    layer.to("meta", torch.float32)
    assert layer(x.to("meta")).shape == (3, 9)
    with pytest.raises(ValueError, match="weight is on meta, but input is on cpu"):
        layer(x)
    layer.to_empty(device="cpu").load_state_dict(state)
    assert_same(layer(x), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"weight": torch.ones(9, 70)},
            "weight has dtype torch.float32, but .*(Linear|recipe) needs",
        ),
        ({"weight": slice(64)}, r"weight has shape \[9, 64\], but must be"),
        ({"weight_scale": torch.ones(8, 1)}, r"weight_scale has shape \[8, 1\], but must be"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"weight": None}, "weight is missing"),
    ],
)
def test_a_bad_state_dict_changes_nothing(layer, x, changes, message):
    expected = layer(x)
    good = QuantizedLinear(layer.in_features, 9, recipe=layer.recipe).state_dict()
    changed = {k: good[k][:, v] if type(v) is slice else v for k, v in changes.items()}
    state = {k: v for k, v in (good | changed).items() if v is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same(layer(x), expected)


def test_missing_and_unexpected_keys(layer):
    result = layer.load_state_dict({"input_scale": torch.ones(1)}, strict=False)
    assert set(result.missing_keys) - {"weight_global_scale"} == {"weight", "weight_scale", "bias"}
    assert result.unexpected_keys == ["input_scale"]


def test_bad_input(layer, x):
    name, k = type(layer).__name__, layer.in_features
    with pytest.raises(
        ValueError, match=rf"{name}: input \[3, {k - 1}\] and weight \[9, {k}\] differ"
    ):
        layer(x[:, 1:])
    with pytest.raises(TypeError, match=rf"{name}: input has dtype torch\.int64"):
        layer(x.long())
    with pytest.raises(ValueError, match="recipe is 'int4'"):
        Fp8Linear.from_float(nn.Linear(2, 2), "int4")
    with pytest.raises(TypeError, match=r"linear must be a torch\.nn\.Linear, not Conv1d"):
        Fp8Linear.from_float(nn.Conv1d(2, 2, 1))


@pytest.mark.parametrize("layer", RECIPES, indirect=True)
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_loading_never_mixes_two_layers(layer, x, dtype):
    other = Fp8Linear.from_float(nn.Linear(70, 9), layer.recipe).state_dict()
    other["weight"], other["bias"] = other["weight"].float().to(dtype), layer.bias.clone()
    saved, before = layer.state_dict(), layer(x)
    sharer = Fp8Linear(70, 9, recipe=layer.recipe)
    sharer.packed_weight, sharer.weight_scale = layer.packed_weight, layer.weight_scale
    sharer.bias = layer.bias
    layer.load_state_dict(other)
    assert not torch.equal(layer(x), before)
    assert_same(sharer(x), layer(x) if dtype == E4M3 else before)
    layer.load_state_dict(saved)
    assert_same(layer(x), before)


def test_the_layout_that_exported_programs_hold():
    layer = Fp8Linear.from_float(nn.Linear(70, 9))
    rows, depth = map(int, layer._layout.split("x"))
    expected = torch.zeros(-(-9 // rows), -(-70 // depth), rows, depth, dtype=torch.uint8)
    n, k = torch.meshgrid(torch.arange(9), torch.arange(70), indexing="ij")
    expected[n // rows, k // depth, n % rows, k % depth] = layer.weight.view(torch.uint8)
    assert_same(layer.packed_weight.view(torch.uint8), expected)


def test_a_scale_of_raw_bytes_is_refused():
    layer = Fp8Linear(128, 1, bias=False, recipe="groupwise")
    exponent = torch.tensor([[128]], dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"weight_scale has dtype torch\.uint8"):
        layer.load_state_dict({"weight": layer.weight, "weight_scale": exponent})
    scale = exponent.view(torch.float8_e8m0fnu)
    layer.load_state_dict({"weight": layer.weight, "weight_scale": scale})
    assert layer.weight_scale.tolist() == [[2]]


def test_a_tensorwise_scale_loads_in_any_shape():
    layer = Fp8Linear(8, 4, bias=False, recipe="tensorwise")
    layer.load_state_dict({"weight": layer.weight, "weight_scale": torch.tensor(0.5)})
    assert layer.weight_scale.tolist() == [[0.5]]


def test_a_4_bit_layer_refuses_an_input_scale():
    layer = QuantizedLinear(32, 4, recipe="int4")
    layer.input_scale = torch.ones(1)
    with pytest.raises(ValueError, match="input_scale is set, but"):
        layer(torch.ones(32))


def test_activations_that_are_set_later_are_checked():
    layer = QuantizedLinear(32, 4, recipe="int4")
    layer.activations = "INT8"
    with pytest.raises(ValueError, match="activations is 'INT8', but"):
        layer(torch.ones(32))


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
def test_a_bad_global_scale_is_refused(value):
    layer = QuantizedLinear(32, 4, recipe="nvfp4")
    with pytest.raises(RuntimeError, match=f"weight_global_scale is {value}, but must be positive"):
        layer.load_state_dict(layer.state_dict() | {"weight_global_scale": torch.tensor([value])})
