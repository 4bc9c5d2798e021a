"""The ops are visible to, and right under, torch's tracers, compilers and modes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import genai_ops
from genai_ops.nn import ALL_RECIPES, Fp8Linear, QuantizedLinear
from samples import OPS, sample, tensors_in
from support import E4M3, assert_same, integers, rowwise_operands, scales


@pytest.mark.parametrize("op", OPS)
def test_a_direct_call_gives_what_the_dispatcher_gives(op):
    direct, dispatched = (
        (torch.manual_seed(0), getattr(home, op)(**sample(op)))[1]
        for home in (genai_ops, torch.ops.genai_ops)
    )
    assert type(direct) is type(dispatched)
    assert_same(tensors_in(direct), tensors_in(dispatched))


class Pipeline(torch.nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.layer = QuantizedLinear.from_float(torch.nn.Linear(96, 33), recipe)
        self.wq, self.w_scale = torch.nn.Buffer(integers(5, 33)), torch.nn.Buffer(scales(5))

    def forward(self, x):
        xq, x_scale = genai_ops.quantize_fp8_row(self.layer(x))
        return genai_ops.f8f8bf16_rowwise(xq, self.wq, x_scale, self.w_scale)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_compile_and_export_with_dynamic_rows(recipe):
    torch.compiler.reset()
    model = Pipeline(recipe)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    rows = {"x": {0: torch.export.Dim("m")}}
    exported = torch.export.export(model, (torch.randn(4, 96),), dynamic_shapes=rows).module()
    for m in (3, 40):
        x = torch.randn(m, 96)
        assert_same(compiled(x), model(x))
        assert_same(exported(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: torch.fx.symbolic_trace(layer),
        lambda layer, x: torch.jit.trace(layer, x),
        lambda layer, x: torch.vmap(layer),
    ],
    ids=["make_fx", "symbolic_trace", "jit.trace", "vmap"],
)
def test_tracers_see_the_layer(trace):
    layer, x = Fp8Linear.from_float(torch.nn.Linear(70, 9, bias=False)), torch.randn(3, 70)
    assert_same(trace(layer, torch.randn(3, 70))(x), layer(x))


def test_the_profiler_sees_the_layer():
    with torch.profiler.profile() as profile:
        Fp8Linear(8, 8)(torch.ones(8))
    assert "genai_ops::quantized_linear" in {event.name for event in profile.events()}


def test_a_lazily_negated_input():
    layer = Fp8Linear.from_float(torch.nn.Linear(1, 9))
    x = torch.randn(3, 1, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_same(layer(x), layer(x.resolve_neg()))


def test_a_lazily_negated_scale():
    xq, wq, x_scale, _ = rowwise_operands(3, 5, 8)
    w_scale = torch.randn(5, dtype=torch.complex64).conj().imag
    expected = genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale.resolve_neg())
    assert_same(genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale), expected)


@pytest.mark.parametrize("op", OPS)
def test_the_profiler_sees_every_op(op):
    arguments = sample(op)
    with torch.profiler.profile() as profile:
        getattr(genai_ops, op)(**arguments)
    assert f"genai_ops::{op}" in {event.name for event in profile.events()}


def test_results_ignore_the_default_device():
    x = torch.ones(2, 8)
    with torch.device("meta"):
        q, scale = genai_ops.quantize_fp8_row(x)
    assert (q.is_cpu, q.dtype, scale.is_cpu) == (True, E4M3, True)
