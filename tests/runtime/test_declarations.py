"""One declaration gives an op its schema, its kernels and its function. Old paths still import."""

import inspect
import pickle
from importlib import import_module
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import Tensor

import genai_ops
from genai_ops._moved import MOVED
from genai_ops.compat import quantizers
from genai_ops.ops import registry
from samples import OPS, sample
from support import assert_same, rowwise_operands, run_python


@pytest.fixture
def op(monkeypatch):
    """The decorator, with tables that other tests do not see."""
    for table in ("SCHEMAS", "DECLARED", "FUNCTIONS", "UPSTREAM"):
        monkeypatch.setattr(registry, table, {})
    return registry.op


def test_an_op_composed_of_others(op):
    @op(upstream=["mslk.moe"])
    def scaled_silu_mul(x0: Tensor, x1: Tensor, factor: float = 2.0) -> Tensor:
        """A docstring."""
        return genai_ops.silu_mul(x0, x1) * factor

    schema = "(Tensor x0, Tensor x1, float factor=2.0) -> Tensor"
    assert (registry.SCHEMAS, scaled_silu_mul.__doc__) == (
        {"scaled_silu_mul": schema},
        "A docstring.",
    )
    assert (
        registry.UPSTREAM["mslk.moe"] == registry.FUNCTIONS == {"scaled_silu_mul": scaled_silu_mul}
    )
    x, y = torch.randn(2, 3, 8)
    compiled = torch.compile(scaled_silu_mul, fullgraph=True, backend="aot_eager")
    for function in (scaled_silu_mul, torch.ops.genai_ops.scaled_silu_mul, compiled):
        assert_same(function(x, y), genai_ops.silu_mul(x, y) * 2)
        assert_same(function(x, x1=y, factor=3.0), genai_ops.silu_mul(x, y) * 3)
    assert np.array_equal(scaled_silu_mul(x.numpy(), y.numpy()), scaled_silu_mul(x, y).numpy())
    assert scaled_silu_mul(x.to("meta"), y.to("meta")).shape == (3, 8)


def test_a_type_that_no_schema_holds_is_refused(op):
    def takes_a_dict(x: Tensor, options: dict) -> Tensor: ...

    with pytest.raises(TypeError, match="cannot take or return <class 'dict'>"):
        op()(takes_a_dict)


@pytest.mark.parametrize("name", OPS)
def test_a_function_and_its_reference_pickle_and_show_their_arguments(name):
    schema = getattr(torch.ops.genai_ops, name).default._schema
    for function in (getattr(genai_ops, name), getattr(genai_ops.reference, name)):
        assert pickle.loads(pickle.dumps(function)) is function
        assert list(inspect.signature(function).parameters) == [a.name for a in schema.arguments]
    assert getattr(genai_ops, name).__doc__


def test_the_dispatcher_converts_or_refuses_what_the_core_does_not_take():
    xq, wq, *_ = rowwise_operands(3, 5, 8)
    expected = genai_ops.f8f8bf16_tensorwise(xq, wq, 2.0)
    for scale in (2, np.float32(2), torch.tensor(2.0)):
        assert_same(genai_ops.f8f8bf16_tensorwise(xq, wq, scale, 1), expected)
    with pytest.raises(RuntimeError, match="argument 'scale'"):
        genai_ops.f8f8bf16_tensorwise(xq, wq, "2")
    with pytest.raises(TypeError, match=r"f8f8bf16_tensorwise\(\) missing .* 'scale'"):
        genai_ops.f8f8bf16_tensorwise(xq, wq)
    assert genai_ops.quantize_fp8_row(torch.ones(2), output_device="meta")[0].is_meta


@pytest.mark.parametrize("name", ["linear", "gemm"])
def test_the_ops_that_name_no_layout_find_it(backend, name):
    results = []
    for op in (f"_packed_{name}", f"_quantized_{name}"):
        torch.manual_seed(0)
        results.append(getattr(torch.ops.genai_ops, op)(**sample(op)))
    assert_same(*results)


def test_a_triton_entry_skips_two_of_the_ops_arguments():
    x, entry = torch.randn(3, 8), quantizers.triton_quantize_fp8_row
    expected = genai_ops.quantize_fp8_row(x, align_rows_to=16)
    for function in (entry, torch.compile(entry, fullgraph=True, backend="eager")):
        assert_same(function(x, None, None, 16), expected)
    with pytest.raises(TypeError, match="triton_quantize_fp8_row takes at most 5"):
        entry(x, None, None, 16, None, None)


def test_old_paths_give_the_same_objects():
    run_python(
        "import genai_ops.gemm, genai_ops.tuning.cache\n"
        "from genai_ops.nn._recipes import Fp8Weight\n"
        "from genai_ops.nn.convert import quantize_model\n"
        "assert genai_ops.gemm.f8f8bf16 is genai_ops.f8f8bf16\n"
        "assert quantize_model is genai_ops.quantize_model\n"
    )
    for old, new in MOVED.items():
        if inspect.ismodule(value := attrgetter(new)(genai_ops)):
            assert import_module(f"genai_ops.{old}") is value
        assert attrgetter(old)(genai_ops) is value
