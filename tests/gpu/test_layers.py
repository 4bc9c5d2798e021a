"""FP8 flavours: what the quantizers give, and how a layer converts its weight when it moves."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import genai_ops
from genai_ops.bench import language_model
from genai_ops.nn import RECIPES, Fp8Linear, QuantizedLinear
from gpu.problems import LAYERS_OF_8_BITS
from simulated import units_run
from support import BF16, E4M3, all_codes, assert_same, integers
from tools.architectures import architectures

FNUZ = torch.float8_e4m3fnuz


def test_quantizers_give_the_devices_own_fp8(simulator):
    own = FNUZ if "gfx942" in simulator else E4M3
    q, scale = genai_ops.quantize_fp8_row(torch.tensor([[7.0, 0.0]]))
    assert (genai_ops.default_fp8(), q.dtype) == (own, own)
    assert q.float().tolist() == [[torch.finfo(own).max, 0]]
    assert_same(scale, torch.tensor([7 / torch.finfo(own).max]))
    with FakeTensorMode():
        assert genai_ops.quantize_fp8_block(torch.ones(2, 2))[0].dtype == own


def test_use_fp8_chooses_another():
    with genai_ops.use_fp8(FNUZ):
        assert genai_ops.quantize_fp8_group(torch.ones(1, 1))[0].float() == 240
    assert genai_ops.default_fp8() == E4M3
    with pytest.raises(TypeError, match=r"use_fp8: dtype is torch\.int8"):
        genai_ops.use_fp8(torch.int8)


def test_to_fnuz_keeps_every_value():
    codes, scale = genai_ops.to_fnuz(all_codes(E4M3), torch.tensor(3.0))
    assert codes.dtype == FNUZ
    assert_same(codes.float() * scale, all_codes(E4M3).float() * 3)
    with pytest.raises(TypeError, match="to_fnuz: codes must be a tensor of"):
        genai_ops.to_fnuz(codes, scale)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_converts_its_weight_once_when_it_moves(simulator, recipe):
    x = integers(3, 256, dtype=BF16)
    with genai_ops.use_backend("cpu"):
        layer = Fp8Linear.from_float(nn.Linear(256, 40, bias=False), recipe)
        state, expected = layer.state_dict(), layer(x)
    units_run(simulator)
    before = layer(x)
    assert "copies" in units_run(simulator)

    layer.to("cpu")  # The simulator's device is the CPU.
    assert layer.packed_weight.dtype == genai_ops.default_fp8()
    held = layer.packed_weight
    assert layer.to("cpu").packed_weight is held
    units_run(simulator)
    assert_same(layer(x), before)
    assert "copies" not in units_run(simulator)
    torch.testing.assert_close(before, expected, rtol=2**-7, atol=1e-5)

    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.weight.dtype == E4M3
        assert_same(twin.state_dict()["weight"].float(), state["weight"].float())
        assert_same(twin.state_dict()["weight_scale"], state["weight_scale"])
    with genai_ops.use_backend("cpu"):
        assert_same(layer(x), expected)
        assert layer.to("cpu").packed_weight.dim() == 4
        assert_same(layer(x), expected)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("m", [3, 21])
def test_a_layer_preshuffles_a_weight_that_a_tile_takes(simulator, recipe, m):
    x = integers(m, 1024, dtype=BF16)
    layer = Fp8Linear(1024, 43, recipe=recipe)
    state = layer.state_dict() | {"weight": integers(43, 1024, dtype=E4M3), "bias": torch.randn(43)}
    state["weight_scale"].fill_(0.5)
    layer.load_state_dict(state)
    assert layer._layout.startswith("preshuffled")
    units_run(simulator)
    y = layer(x)
    assert {unit.split("_")[0] for unit in units_run(simulator)} - {"shape", "reduce"} == {
        "skinny" if m == 3 else "preshuffled"
    }
    assert_same(layer.state_dict()["weight"].float(), state["weight"].float())
    assert_same(pickle.loads(pickle.dumps(layer))(x), y)
    program = torch.export.export(layer, (x,)).module()
    with genai_ops.use_backend("cpu"):  # As an exported program does on another machine.
        for elsewhere in (program(x), layer.to("cpu")(x)):
            torch.testing.assert_close(elsewhere, y, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    ("recipe", "k"),
    [("rowwise", 256), ("rowwise", 576), ("groupwise", 1024), ("weight-only", 1024)],
)
def test_other_weights_stay_in_rows(simulator, recipe, k):
    assert Fp8Linear(k, 32, recipe=recipe)._layout.startswith("rows")


class TorchWork(TorchDispatchMode):
    """Lists our ops, and those of torch's that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.__name__.partition(".")[0])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", LAYERS_OF_8_BITS.values())
@pytest.mark.parametrize("name", ["input_scale", "input_scale_ub"])
@pytest.mark.parametrize("architecture", architectures())
@torch.no_grad()
def test_a_fixed_scale_or_a_cap_takes_no_launch_of_its_own(
    simulated_as, architecture, recipe, name
):
    simulator = simulated_as(architecture)
    layer = QuantizedLinear.from_float(nn.Linear(512, 32).bfloat16(), recipe)
    setattr(layer, name, torch.tensor(0.25))
    x = torch.randn(5, 512, dtype=BF16)
    units_run(simulator)
    with TorchWork() as work:
        layer(x)
    quantizer = "quantize_with_scale" if name == "input_scale" else "quantize"
    assert work.names == [quantizer, "quantized_gemm"]
    assert "copies" not in units_run(simulator)


def test_every_code_survives_the_moves(simulator):
    layer, x = Fp8Linear(1, 256, bias=False, recipe="weight-only"), torch.ones(1, 1)
    layer.load_state_dict({"weight": all_codes(E4M3)[:, None], "weight_scale": torch.ones(256, 1)})
    expected = all_codes(E4M3).float()[None]
    assert_same(layer(x), expected)
    assert_same(layer.weight.float().T, expected)
    with genai_ops.use_backend("cpu"):
        assert_same(layer(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kernels"),
    [("gfx942", {"rowwise", "preshuffled"}), ("sm_90a", {"rowwise"}), ("sm_89", {"decode"})],
)
@torch.no_grad()
def test_a_decoder_layer_of_smollm2_gives_the_cpus_output(simulated_as, architecture, kernels):
    tokenizer, model = language_model.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    layer, calls = genai_ops.quantize_model(model).model.layers[5], []
    hook = layer.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    text = "The sky is blue because air scatters short waves of light more than long ones. " * 4
    model(**tokenizer(text, return_tensors="pt"), use_cache=False)
    hook.remove()
    ((arguments, options, expected),) = calls

    backend = simulated_as(architecture)
    layer.to("cpu")  # It packs the weights for that back end.
    units_run(backend)
    actual = layer(*arguments, **options)
    assert {unit.split("_")[0] for unit in units_run(backend)} >= {"shape", *kernels}
    # The codes are the same, and only the order of the fp32 sums differs. That moves the odd bf16
    # result by one place, which the next quantizer may turn into one FP8 place of one input.
    assert (actual != expected).float().mean() < 0.02
    assert ((actual - expected).float().norm(dim=-1) <= 2**-8 * expected.float().norm(dim=-1)).all()
