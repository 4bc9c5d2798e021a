"""The 4-bit and MX functions compile, export and are explained, and need no recent torch."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import genai_ops
from genai_ops.explaining import calls, mixed_calls
from low_bit import grouped_by_depth, quantizer_samples
from support import BF16, assert_same, run_python


@pytest.mark.slow_when_sanitized
@pytest.mark.parametrize("name", quantizer_samples())
def test_a_quantizer_traces_whole_and_reads_no_value(name):
    function, arguments = getattr(genai_ops, name), quantizer_samples()[name]
    expected = function(**arguments)
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(**arguments), expected)
    on_meta = function(**tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments))
    for fake, real in zip(tree_leaves(on_meta), tree_leaves(expected), strict=True):
        assert (fake.shape, fake.dtype) == (real.shape, real.dtype)


def test_the_fake_result_of_groups_along_k():
    arguments = grouped_by_depth("mxfp4", 3, 5, (32, 64))
    on_meta = tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments)
    assert genai_ops.f4f4bf16_grouped_mm(**on_meta).shape == (2, 3, 5)


class ThreeFormats(torch.nn.Module):
    def __init__(self):
        super().__init__()
        w = torch.randn(64, 64).to(BF16)
        mx, nv = genai_ops.triton_quantize_mx4(w), genai_ops.triton_quantize_nvfp4(w, None)
        self.mx, self.mx_scale = map(torch.nn.Buffer, mx)
        self.nv, self.nv_scale = (torch.nn.Buffer(each.view(torch.uint8)) for each in nv)

    def forward(self, x):
        xq, x_scale = genai_ops.triton_quantize_mx4(x)
        x = genai_ops.f4f4bf16(xq, self.mx, x_scale, self.mx_scale)
        g = genai_ops.global_scale_nvfp4(x)
        xq, x_scale = genai_ops.triton_quantize_nvfp4(x, g)
        x = genai_ops.f4f4bf16(xq, self.nv, x_scale, self.nv_scale, None, 1 / g)
        x_scale, xq = genai_ops.to_mxfp8(x)
        return genai_ops.mx8mx4bf16(xq, self.mx, genai_ops.to_blocked(x_scale), self.mx_scale)


@pytest.mark.slow_when_sanitized
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 recompiles for each count of rows")
def test_a_model_compiles_and_exports_with_dynamic_rows():
    torch.compiler.reset()
    model, example = ThreeFormats(), (torch.randn(5, 64).to(BF16),)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    program = torch.export.export(model, example, dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})
    compiled(*example)
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (3, 40):
            x = torch.randn(m, 64).to(BF16)
            for function in (compiled, program.module()):
                assert_same(function(x), model(x))
    x = torch.randn(130, 64).to(BF16)
    assert_same(compiled(x), model(x))


def test_explain():
    layers = [f"QuantizedLinear-{recipe}" for recipe in ("int4", "mxfp4", "nvfp4", "mxfp8")]
    assert set(layers) < calls.LAYERS.keys()
    for op in (*layers, *mixed_calls.INT4_GEMMS, *mixed_calls.MX_GEMMS):
        found = genai_ops.explain(op, (4096, 1001, 4128), "avx2")
        assert (found.steps, found.warnings) == (("mixed strips",), ())
        with pytest.raises(ValueError, match=r"^explain: (K|in_features) is 333, but"):
            genai_ops.explain(op, (1, 16, 333))
    for op in mixed_calls.QUANTIZERS:
        assert genai_ops.explain(op, (5, 1, 64)).steps == ("quantize",)
    in_int8 = genai_ops.explain(layers[0], (1, 64, 64), "avx2", activations="int8")
    assert in_int8.kernel == "mixed direct"
    with pytest.raises(ValueError, match="explain: activations is 'int8', but with the mxfp8"):
        genai_ops.explain(layers[3], (1, 64, 64), activations="int8")


def test_a_torch_without_fp4_and_e8m0_gets_bytes():
    code = """
import torch, torch._dynamo, torch.export
for name in "float4_e2m1fn_x2", "float8_e8m0fnu": vars(torch).pop(name, None)
import genai_ops
x = torch.ones(2, 32)
print(genai_ops.triton_quantize_nvfp4(x, None)[0].dtype, genai_ops.to_mxfp8(x)[0].dtype)
"""
    assert run_python(code) == "torch.uint8 torch.uint8\n"
