"""Every op passes torch's own checks, and a model built from them compiles and exports."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import genai_ops
from genai_ops._schemas import SCHEMAS
from samples import ONLY_ON_A_CPU, sample, tensors_in
from support import BF16, FP8, assert_same

pytestmark = pytest.mark.best_cpu_only

WITHOUT_OUTPUT = {"f8f8bf16_rowwise_batched": "output", "bf16bf16bf16_grouped_stacked": "out"}
WITHOUT_OUTPUT |= dict.fromkeys(("f4f4bf16", "mx8mx8bf16_grouped_mm"), "output")
WITHOUT_OUTPUT |= {"bf16bf16bf16_grouped_grad": "out", "bf16bf16bf16_grouped_wgrad": "output"}
OTHER_OPTIONS = {
    "quantize_fp8_row": {"align_rows_to": 16},
    "quantize_fp8_per_row": {"output_dtype": torch.float8_e5m2},
    "quantize_fp8_block": {"k_major": False},
    "quantize_fp8_group": {"k_major": False},
} | {op: {name: None} for op, name in WITHOUT_OUTPUT.items()}
WITH_GRADIENTS = {
    "_quantized_linear": ("input", "bias"),
    "_packed_linear": ("input", "bias"),
    "_mixed_linear": ("input", "bias"),
    "_with_linear_gradient": ("result", "input", "bias"),
    "_expert_linear": ("x",),
    "_fused_moe": ("x", "topk_weights"),
}
every_call = pytest.mark.parametrize(
    ("op", "options"),
    [*((op, {}) for op in SCHEMAS), *OTHER_OPTIONS.items()],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)


def skip_if_refused(op, backend):
    if op in ONLY_ON_A_CPU and not backend.startswith("cpu"):
        pytest.skip("test_decoder.py checks that a GPU refuses it")


@every_call
@pytest.mark.slow_when_sanitized
@pytest.mark.in_turn
def test_opcheck(backend, op, options):
    skip_if_refused(op, backend)
    arguments = sample(op) | options
    checks = ["test_faketensor", "test_aot_dispatch_dynamic"]
    # The schema check compares inputs with allclose, which has no FP8. The next test stands in.
    if not any(tensor.dtype in FP8 for tensor in tensors_in(list(arguments.values()))):
        checks.append("test_schema")
    overload = getattr(torch.ops.genai_ops, op).default
    results = torch.library.opcheck(overload, (), arguments, test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def written_by(op):
    arguments = getattr(torch.ops.genai_ops, op).default._schema.arguments
    return {declared.name for declared in arguments if declared.alias_info}


@every_call
@pytest.mark.parametrize("namespace", [genai_ops, torch.ops.genai_ops], ids=["function", "op"])
def test_an_input_that_requires_a_gradient(namespace, op, options):
    """The values are the same, and a backward pass raises unless the op has that gradient."""
    function = getattr(torch.ops.genai_ops if op.startswith("_") else namespace, op)
    arguments = sample(op) | options
    inputs = tensors_in([value for name, value in arguments.items() if name not in written_by(op)])
    given = tensors_in([arguments.get(name) for name in written_by(op)])
    expected = [result.clone() for result in tensors_in(function(**arguments))]
    supported = [arguments[name] for name in WITH_GRADIENTS.get(op, ())]
    only_writes = op.endswith("_out") or op.startswith("scatter_add")
    for tensor in filter(torch.is_floating_point, inputs):
        tensor.requires_grad_()
        with pytest.warns(match="has no gradient") if only_writes else nullcontext():
            results = tensors_in(function(**arguments))
        assert_same([result.detach() for result in results], expected)
        assert not any(output.requires_grad for output in given)
        has_one = any(tensor is each for each in supported)
        for result in filter(torch.is_floating_point, results):
            refusal = pytest.raises(NotImplementedError, match="has no gradient with respect to")
            with nullcontext() if has_one else refusal:
                result.backward(torch.ones_like(result), retain_graph=True)
        assert (tensor.grad is not None) == has_one
        tensor.requires_grad_(False)


@every_call
def test_a_forward_mode_derivative_is_refused(op, options):
    arguments = sample(op) | options
    for name, value in arguments.items():
        if torch.is_tensor(value) and value.dtype in (BF16, torch.float32):
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(value, torch.ones_like(value))
                with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                    getattr(torch.ops.genai_ops, op)(**arguments | {name: dual})


@every_call
def test_only_what_the_schema_marks_is_written_or_returned(backend, op, options):
    skip_if_refused(op, backend)
    overload, arguments = getattr(torch.ops.genai_ops, op).default, sample(op) | options
    marked = written_by(op)
    if op == "_tbe_lookup":  # It writes only to repair, which test_tbe_bounds.py covers.
        marked = set()
    inputs = [
        (name in marked, t, t.clone(), t._version)
        for name, value in arguments.items()
        for t in tensors_in(value)
    ]
    memory = [result.untyped_storage().data_ptr() for result in tensors_in(overload(**arguments))]
    assert len(set(memory)) == len(memory)
    for is_marked, tensor, before, version in inputs:
        assert torch.equal(tensor.float(), before.float()) != is_marked
        assert (tensor._version > version) == is_marked
        assert (tensor.untyped_storage().data_ptr() in memory) == (is_marked and bool(memory))


class Experts(nn.Module):
    """Two of four gated experts for each token, on the grouped ops that `form` names."""

    def __init__(self, form):
        super().__init__()
        self.form, self.router = form, genai_ops.nn.Fp8Linear.from_float(nn.Linear(160, 4))
        for name, shape in (("up", (4, 2 * 136, 160)), ("down", (4, 160, 136))):
            w = torch.randn(shape).to(BF16) / 12
            codes, scale = genai_ops.quantize_fp8_row(w)
            if form == "groupwise":
                parts = [genai_ops.quantize_fp8_block(each, 128, 128, k_major=False) for each in w]
                codes, scale = map(torch.stack, zip(*parts, strict=True))
            self.register_buffer(name, w if form == "bf16" else codes)
            self.register_buffer(f"{name}_scale", scale)

    def project(self, x, w, w_scale, sizes, quantized=None):
        output = x.new_empty(x.shape[0], w.shape[1])
        if self.form == "bf16":
            return genai_ops.bf16bf16bf16_grouped_stacked(
                x, w, sizes, output if quantized else None
            )
        if self.form == "groupwise":
            xq, x_scale = genai_ops.quantize_fp8_group(x, m_sizes=sizes)
            return genai_ops.f8f8bf16_groupwise_grouped(xq, w, x_scale, w_scale, sizes)
        xq, x_scale = quantized or genai_ops.quantize_fp8_row(x)
        if self.form == "offsets":
            offsets = sizes.cumsum(0).int()
            return genai_ops.f8f8bf16_rowwise_grouped_mm(xq, w, x_scale, w_scale, offsets, output)
        return genai_ops.f8f8bf16_rowwise_grouped_stacked(xq, w, x_scale, w_scale, sizes)

    def forward(self, x):
        experts = self.router(x.float()).topk(2).indices.flatten()
        order = experts.argsort(stable=True)
        sizes = (experts[:, None] == torch.arange(4)).sum(0)
        gate, up = self.project(x[order // 2], self.up, self.up_scale, sizes).chunk(2, dim=1)
        hidden, quantized = genai_ops.silu_mul(gate, up), genai_ops.silu_mul_quant(gate, up)
        y = self.project(hidden, self.down, self.down_scale, sizes, quantized)
        return y[order.argsort()].unflatten(0, (-1, 2)).sum(1)


@pytest.mark.in_turn
@pytest.mark.slow_when_sanitized
@pytest.mark.parametrize("form", ["stacked", "offsets", "groupwise", "bf16"])
def test_a_mixture_of_experts_compiles_and_exports_with_dynamic_rows(backend, form):
    torch.compiler.reset()
    model = Experts(form)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    example = (torch.randn(5, 160).to(BF16),)
    program = torch.export.export(model, example, dynamic_shapes={"x": {0: torch.export.Dim("m")}})
    compiled(*example)
    traced = (compiled, program.module(), program.run_decompositions().module())
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (3, 40):
            x = torch.randn(m, 160).to(BF16)
            expected = model(x)
            assert expected.float().std() > 0.1
            for function in traced:
                assert_same(function(x), expected)
