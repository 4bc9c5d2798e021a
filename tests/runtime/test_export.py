"""An exported program holds only public ops, and runs again from a file or under AOTInductor."""

import pytest
import torch

import genai_ops
from genai_ops.nn import ALL_RECIPES, ExpertWeights, QuantizedLinear
from sparse import random_inputs, random_module
from support import BF16, assert_same, run_python


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [QuantizedLinear.from_float(torch.nn.Linear(32, 32), each) for each in ALL_RECIPES]
        static = genai_ops.weights.quantize(torch.randn(32, 32))._replace(input_scale=torch.ones(1))
        self.layers = torch.nn.ModuleList([*layers, QuantizedLinear.from_quantized(static)])
        self.experts = ExpertWeights.from_float(torch.randn(3, 32, 32), "int4")
        self.tables = random_module((9, 8, genai_ops.tbe.SparseType.INT8))

    def forward(self, x, ids, indices, offsets):
        return (
            *(layer(x) for layer in self.layers),
            genai_ops.fused_moe(x, self.experts, self.experts, ids, x[:, :2]),
            genai_ops.bf16bf16bf16_grouped_stacked(x, x[None, :2], ids.new_full((1,), 2)),
            genai_ops.to_mxfp8(x)[1].view(torch.uint8),
            self.tables(indices, offsets),
        )

    def inputs(self, tokens):
        x, ids = torch.randn(tokens, 32).to(BF16), torch.randint(3, (tokens, 2))
        return x, ids, *self.bags


@pytest.fixture
def exported():
    model, tokens = Everything(), {0: torch.export.Dim("tokens", min=3)}
    model.bags = random_inputs(model.tables, 2, 5)
    return model, torch.export.export(
        model, model.inputs(4), dynamic_shapes=[tokens, tokens, None, None]
    )


def test_every_op_has_a_public_name(exported, tmp_path):
    model, program = exported
    for form in (program, program.run_decompositions()):
        targets = [each for node in form.graph.nodes for each in (node.target, *node.args[:1])]
        ours = {each._opname for each in targets if getattr(each, "namespace", "") == "genai_ops"}
        assert ours > {
            "quantized_linear",
            "mixed_linear",
            "quantized_gemm",
            "fused_moe",
            "tbe_lookup",
        }
        assert not [name for name in ours if name.startswith("_")]
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = model.inputs(7)
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(*inputs), model(*inputs))


def test_only_old_programs_need_a_private_name():
    names = {each.name for each in torch._C._jit_get_all_schemas()}
    private = {name for name in names if name.startswith("genai_ops::_")}
    alone = {name for name in private if name.replace("::_", "::") not in names}
    assert alone == {"genai_ops::_packed_linear", "genai_ops::_packed_gemm"}


@pytest.mark.slow
def test_aotinductor_in_another_process(exported, tmp_path):
    model, program = exported
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    inputs = model.inputs(7)
    torch.save((inputs, model(*inputs)), tmp_path / "expected")
    run_python(
        "import torch, genai_ops, support\n"
        f"inputs, expected = torch.load({str(tmp_path / 'expected')!r})\n"
        f"compiled = torch._inductor.aoti_load_package({path!r})\n"
        "support.assert_same(tuple(compiled(*inputs)), expected)"
    )
