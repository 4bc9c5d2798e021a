"""What should stay float does, with a reason, and the rest converts."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from architectures import build, logits
from genai_ops import quantize_model, skipped_layers
from genai_ops.nn import Fp8Linear
from models import distance, names_of, tiny
from support import ROOT, run_python


@pytest.mark.parametrize(
    ("name", "layer", "reason"),
    [
        ("JambaForCausalLM", "dt_proj", "its weight is read by JambaMambaMixer.forward"),
        ("LongcatFlashForCausalLM", "router.classifier", "it is a router"),
        ("Qwen2MoeForCausalLM", "shared_expert_gate", "it is a router"),
        ("HunYuanMoEV1ForCausalLM", "gate.wg", "it is a router"),
        ("WhisperForCausalLM", "proj_out", "it is an output head"),
        ("BertLMHeadModel", "predictions.decoder", "it is an output head"),
        ("LlamaForSequenceClassification", "score", "it is an output head"),
        ("BertForQuestionAnswering", "qa_outputs", "it is an output head"),
        (
            "JetMoeForCausalLM",
            "mlp.input_linear",
            "JetMoeParallelExperts is not on transformers' interface for experts",
        ),
        ("T5ForConditionalGeneration", "wo", "the model keeps it in fp32"),
    ],
)
@pytest.mark.filterwarnings("ignore:quantize_model. most weights")
def test_a_reason(name, layer, reason):
    skipped = skipped_layers(copy.deepcopy(quantize_model(build(name))))
    assert {why for path, why in skipped.items() if path.endswith(layer)} == {reason}


@pytest.mark.parametrize(
    "name", ["BloomForCausalLM", "FalconForCausalLM", "GPT2LMHeadModel", "Mamba2ForCausalLM"]
)
def test_all_but_the_head_converts(name):
    floats = build(name)
    model = quantize_model(copy.deepcopy(floats))
    assert list(skipped_layers(model)) == ["lm_head"]
    assert 0 < distance(logits(model), logits(floats)) < 0.15


def test_a_skip_that_frees_the_head_warns():
    with pytest.warns(UserWarning, match="lets the output head 'proj_out' be quantized"):
        model = quantize_model(build("WhisperForCausalLM"), skip=["fc1"])
    model.tie_weights()
    assert type(model.proj_out) is Fp8Linear
    assert set(skipped_layers(model).values()) == {"skip has 'fc1'"}


def test_one_line_says_what_was_converted(caplog, capsys, monkeypatch):
    line = "genai_ops: quantized 14 layers, from 320.0 KiB to 84.5 KiB; 1 left float"
    quantize_model(tiny(intermediate_size=128))  # No layout pads these sizes.
    assert [each.message.startswith(line) for each in caplog.records] == [True]
    monkeypatch.setattr(logging.root, "handlers", [])
    quantize_model(tiny(intermediate_size=128))
    assert capsys.readouterr().err.startswith(line)


def multiply(x, layer):
    return F.linear(x, layer.weight)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.direct, self.aliased, self.handed = (nn.Linear(8, 8) for _ in range(4))
        self.listed, self.indexed = (
            nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]) for _ in "ab"
        )
        self.hidden = nn.ModuleDict({"inner": nn.Linear(8, 8)})

    def forward(self, x):
        alias = self.aliased
        x = self.called(x) @ self.direct.weight.float() @ alias.weight
        for _, layer in enumerate(self.listed):
            x = x @ layer.weight
        x = multiply(self.indexed[0](x), self.handed) @ self.indexed[-1].weight
        return x @ self.get_submodule("hidden.inner").weight.float()


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:quantize_model. most weights")
def test_however_a_parent_reads_a_weight_it_gets_floats():
    floats, x = Parent(), torch.randn(4, 8)
    model = quantize_model(copy.deepcopy(floats))
    assert names_of(model, Fp8Linear) == ["called", "indexed.0", "hidden.inner"]
    with pytest.warns(UserWarning, match="Parent reads the weight of a quantized layer"):
        assert distance(y := model(x), floats(x)) < 0.1
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), y)
    seen = []
    model.called.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    with pytest.warns(UserWarning, match="reads the weight"):
        model(x)
    assert seen == [model.hidden["inner"].weight.dtype] == [torch.float8_e4m3fn]


def test_a_parent_with_no_source():
    scope = {"nn": nn}
    exec("class Net(nn.Module):\n  def forward(self, x): return self.a(x) @ self.b.weight", scope)
    model = scope["Net"]()
    model.a, model.b = nn.Linear(8, 8), nn.Linear(8, 8)
    assert names_of(quantize_model(model), Fp8Linear) == ["a"]


@pytest.mark.parametrize(
    ("forward", "converts"),
    [
        (lambda self, x: x @ self.weight.T + self.bias, True),
        (lambda self, x: F.linear(x, self.weight, self.bias).clamp(-1e4, 1e4), False),
        (lambda self, x: F.linear(x.float(), self.weight.float(), self.bias.float()), False),
        (lambda self, x: F.dropout(F.linear(x, self.weight, self.bias), 0.5, self.training), False),
        (lambda self, x, mask=None: F.linear(x, self.weight, self.bias), False),
    ],
)
def test_a_subclass_converts_only_if_it_is_plain(forward, converts):
    model = nn.Sequential(type("Mine", (nn.Linear,), {"forward": forward})(8, 8), nn.Linear(8, 8))
    skipped = skipped_layers(quantize_model(model))
    assert skipped == ({} if converts else {"0": "Mine does more than a linear layer"})


def test_num_parameters():
    floats = tiny("Qwen3Moe")
    model = quantize_model(copy.deepcopy(floats))
    for part in (lambda each: each, lambda each: each.model):
        for options in ({}, {"exclude_embeddings": True}):
            assert part(model).num_parameters(**options) == part(floats).num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == sum(map(torch.numel, model.parameters()))


def test_a_model_that_torchao_has_quantized():
    code = """
import torch, genai_ops
from torchao.quantization import Int8WeightOnlyConfig, quantize_
quantize_(model := torch.nn.Sequential(torch.nn.Linear(64, 64)), Int8WeightOnlyConfig())
try:
    genai_ops.quantize_model(model)
except TypeError as error:
    print(error)
"""
    said = run_python(f"import sys; sys.path.append('{ROOT / '.venv/apart'}'){code}")
    assert "0.weight is a Int8Tensor, which is quantized or sharded already" in said


@pytest.mark.parametrize("recipe", ["rowwise", "groupwise", "tensorwise"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "WhisperForCausalLM", "MambaForCausalLM"])
def test_a_state_dict_with_the_releases_choice_of_layers(name, recipe):
    old = build(name)
    for path in set(names_of(old, nn.Linear)) - {"lm_head"}:
        old.set_submodule(path, Fp8Linear.from_float(old.get_submodule(path), recipe))
    blank = build(name)
    for parameter in blank.parameters():
        parameter.data.zero_()
    model, expected = (
        copy.deepcopy(quantize_model(blank, recipe)),
        quantize_model(build(name), recipe),
    )
    model.load_state_dict(old.state_dict())
    for key, value in expected.state_dict().items():
        is_widened = "dt_proj.weight" in key
        torch.testing.assert_close(
            model.state_dict()[key].float(),
            value.float(),
            rtol=is_widened / 16,
            atol=is_widened / 1e4,
        )
