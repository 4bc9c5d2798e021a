"""Every kind of experts loads, computes what transformers computes, saves, and loads again."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from genai_ops import load_model, quantize_model, save_model, skipped_layers
from genai_ops.cli import main
from genai_ops.nn import ExpertWeights, Fp8Experts, QuantizedExperts, QuantizedLinear
from genai_ops.runtime.files import BadFileError
from models import EVERY_KIND_OF_EXPERTS, distance, logits, tiny_moe, widened
from support import BF16, E4M3

pytestmark = pytest.mark.filterwarnings("ignore:(save_model|quantize).*transformers")
# Beside the same weights in floats, what is left is the rounding of inputs and of products. FP8
# moves each of a gate, an up and a down by 3% or 4%, in each of two layers.
ROUNDING = {"rowwise": 0.12, "groupwise": 0.12, "int8": 0.04}


def experts_in(model):
    return [each for each in model.modules() if isinstance(each, QuantizedExperts)]


def assert_near(model, floats, recipe):
    """By the median token, since a rounding can send one to another expert."""
    ours, theirs = logits(model)[0], logits(floats)[0]
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < ROUNDING.get(recipe, 0.015)


@pytest.mark.parametrize("family", EVERY_KIND_OF_EXPERTS)
@pytest.mark.parametrize(
    "recipe",
    [
        *("rowwise", "int4"),
        *(
            pytest.param(each, marks=pytest.mark.exhaustive)
            for each in ("groupwise", "int8", "mxfp4", "nvfp4", "mxfp8")
        ),
    ],
)
def test_a_model_loads_matches_saves_and_loads_again(tmp_path, family, recipe):
    (floats := tiny_moe(family)).save_pretrained(tmp_path / "float")
    model = load_model(tmp_path / "float", recipe=recipe)
    assert experts_in(model)
    assert all("activation=" in each.extra_repr() for each in experts_in(model))
    assert not any("experts" in name.split(".") for name in skipped_layers(model))
    assert model.num_parameters() == floats.num_parameters()
    assert_near(model, widened(model, floats), recipe)

    save_model(model, tmp_path / "saved")
    assert main(["quantize", f"{tmp_path}/float", f"{tmp_path}/out", f"--recipe={recipe}"]) == 0
    twins = [load_model(tmp_path / folder) for folder in ("saved", "out")]
    twins += [quantize_model(floats, recipe), pickle.loads(pickle.dumps(model))]
    for twin in twins:
        assert torch.equal(logits(twin), logits(model))


@pytest.mark.parametrize("family", ["Qwen3Moe", "Llama4", "NemotronH"])
def test_transformers_reads_our_int4_experts(tmp_path, family, recwarn):
    save_model(model := quantize_model(tiny_moe(family), "int4"), tmp_path)
    assert not [each for each in recwarn if "cannot read" in str(each.message)]
    assert_near(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "int4")


@pytest.mark.parametrize("recipe", ["int8", "nvfp4", "mxfp8"])
def test_saving_warns_of_experts_that_transformers_misreads(tmp_path, recipe):
    with pytest.warns(UserWarning, match=f"it misreads {recipe} experts"):
        save_model(quantize_model(tiny_moe("Mixtral"), recipe), tmp_path)


def rewrite(folder, change, quantization):
    """`change` gives the tensors to store for a stack of experts, by the ends of their names."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name, each in tensors.items() if each.dim() == 3]:
        tensors |= {name + end: each for end, each in change(tensors.pop(name)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return tensors


def write_gpt_oss(folder, spoil=lambda parts: parts):
    def random_codes(stack):
        shape = len(stack), stack.shape[2], stack.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        return spoil({"_blocks": blocks, "_scales": torch.randint(120, 124, shape).byte()})

    tiny_moe("GptOss").save_pretrained(folder)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return rewrite(
        folder, random_codes, {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    )


def test_gpt_oss_runs_and_saves_as_it_is_published(tmp_path):
    stored = write_gpt_oss(tmp_path / "given")
    widening = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.GptOssForCausalLM.from_pretrained(
        tmp_path / "given", quantization_config=widening
    ).float()
    model = load_model(tmp_path / "given")
    ours, floats = (each.model.layers[1].mlp.experts for each in (model, theirs))
    assert torch.equal(ours.up_proj.dequantize(), floats.gate_up_proj.mT[:, 1::2])
    assert torch.equal(ours.down_proj.dequantize(), floats.down_proj.mT)
    assert_near(model, theirs, "mxfp4")
    assert_near(load_model(tmp_path / "given", activations="int8"), theirs, "int8")
    with pytest.warns(UserWarning, match="are widened"):
        partly = load_model(tmp_path / "given", skip=["layers.1"])
    assert torch.equal(partly.model.layers[1].mlp.experts.gate_up_proj, floats.gate_up_proj)

    save_model(model, tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert saved.keys() == stored.keys()
    assert all(torch.equal(saved[name], stored[name]) for name in stored)
    assert torch.equal(logits(load_model(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts: {"_blocks": parts["_blocks"]}, "is quantized, but .*_scales is missing"),
        (lambda parts: parts | {"_scales": parts["_scales"][:2]}, r"_scales is U8 \[2, .*needs"),
        (lambda parts: parts | {"_blocks": parts["_blocks"].char()}, "_blocks is I8"),
        (lambda parts: parts | {"_scales": parts["_scales"] | 255}, "holds nan"),
    ],
)
def test_a_damaged_gpt_oss_is_refused(tmp_path, spoil, message):
    write_gpt_oss(tmp_path, spoil)
    with pytest.raises(BadFileError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "end", "reduced"),
    [
        ("Llama4", {"quant_method": "fbgemm_fp8"}, "_scale", (1,)),
        ("GptOss", {"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (1, 2)),
        (
            "GraniteMoe",
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "_scale_inv",
            None,
        ),
    ],
)
def test_fp8_experts_that_are_stored_as_one_tensor(tmp_path, family, config, end, reduced):
    values = []

    def in_fp8(stack):
        if reduced:
            scale = each = stack.abs().amax(reduced, keepdim=True) / 448
        else:
            scale = (torch.rand(len(stack), *(size // 128 for size in stack.shape[1:])) + 1) / 448
            each = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
        codes = (stack / each).clamp(-448, 448).to(E4M3)
        values.append(codes.float() * each)
        return {"": codes, end: scale}

    tiny_moe(family, hidden_size=256, intermediate_size=128, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    rewrite(tmp_path, in_fp8, config)
    (experts,) = experts_in(model := load_model(tmp_path))
    save_model(model, tmp_path / "saved")
    assert torch.equal(logits(load_model(tmp_path / "saved")), logits(model))
    assert type(experts) is Fp8Experts
    gate, up, down = (each.dequantize() for each in experts.projections())
    found = experts.kind.joined([gate, up]), experts.kind.joined([down])
    assert sorted(values, key=torch.numel, reverse=True)[0].equal(found[0])
    assert any(each.equal(found[1]) for each in values)


@pytest.mark.parametrize("family", ["GptOss", "NemotronH", "Llama4"])
def test_a_float_state_dict_is_quantized_as_it_loads(family):
    floats, other = tiny_moe(family), tiny_moe(family)
    (name, *_) = (name for name, each in floats.named_modules() if name.endswith(".experts"))
    wanted, loaded = (
        QuantizedExperts.from_float(each.get_submodule(name), "int4") for each in (floats, other)
    )
    loaded.load_state_dict(floats.get_submodule(name).state_dict())
    given = torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)
    assert torch.equal(loaded(*given), wanted(*given))


def test_an_activation_that_the_kernels_lack_runs_between_them():
    floats = tiny_moe("Qwen3Moe").model.layers[0].mlp.experts
    experts = QuantizedExperts.from_float(floats, "mxfp8")
    floats.act_fn = experts.act_fn = torch.nn.Tanh()
    assert experts.extra_repr() == "not fused"
    given = torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)
    assert distance(experts(*given), floats(*given).detach()) < 0.06
    with pytest.raises(ValueError, match="topk_ids has shape"):
        experts(given[0][:1], *given[1:])
    with pytest.raises(ValueError, match="topk_weights has shape"):
        experts(*given[:2], given[2][:, :1])


def test_llama_4_under_accelerates_hooks(tmp_path):
    tiny_moe("Llama4").save_pretrained(tmp_path)
    placed = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path / "d"}
    plain, hooked = (load_model(tmp_path, recipe="rowwise", **each) for each in ({}, placed))
    assert torch.equal(logits(hooked), logits(plain))


@pytest.mark.parametrize("tracer", ["export", "compile"])
def test_float_experts_trace_before_their_first_call(tracer):
    (model := tiny_moe("GptOss").to(BF16)).set_experts_implementation("genai_ops")
    experts = model.requires_grad_(False).model.layers[0].mlp.experts
    given = torch.randn(5, 64).to(BF16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    if tracer == "export":
        traced = torch.export.export(experts, given).module()
    else:
        traced = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(*given), experts(*given))


def test_layers_of_one_stack_must_share_their_cap():
    layers = [QuantizedLinear(64, 16) for _ in range(2)]
    for cap, layer in enumerate(layers, 1):
        layer.input_scale_ub = torch.tensor([float(cap)])
    with pytest.raises(ValueError, match="expert 1 has another scheme, shape or cap"):
        ExpertWeights.from_layers(layers)


@pytest.mark.parametrize("family", ["Qwen3Moe", "NemotronH", "GptOss"])
def test_float_experts_through_transformers_interface(family):
    floats = tiny_moe(family).to(BF16)
    (model := copy.deepcopy(floats)).set_experts_implementation("genai_ops")
    with torch.profiler.profile() as profile:
        assert_near(model, floats, "bf16")
    assert any(event.name == "genai_ops::fused_moe" for event in profile.events())
    assert all(map(torch.equal, model.parameters(), floats.parameters()))
