"""PEFT trains, saves, loads and serves LoRA adapters over a quantized base."""

import copy

import peft
import pytest
import torch
import transformers

from architectures import build
from genai_ops import load_model, quantize_model, save_model, skipped_layers
from genai_ops.nn import ALL_RECIPES, Fp8Linear
from models import cosine, distance, logits, names_of, tiny
from support import run_python

IDS = torch.arange(3, 90, 7)[None]


def adapted(model, targets=("q_proj", "v_proj", "o_proj"), **options):
    torch.manual_seed(1)
    targets = targets if isinstance(targets, str) else list(targets)
    config = peft.LoraConfig(target_modules=targets, **{"init_lora_weights": False} | options)
    return peft.get_peft_model(model, config)


def gradients(model):
    model(IDS, labels=IDS).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_gradients_are_near_the_float_models(recipe):
    floats = tiny()
    model = adapted(quantize_model(copy.deepcopy(floats), recipe), "all-linear")
    assert cosine(gradients(model), gradients(adapted(floats, "all-linear"))) > 0.98


@pytest.mark.parametrize(
    ("name", "targets"),
    [("GPT2LMHeadModel", ["c_attn"]), ("MixtralForCausalLM", ["q_proj", "v_proj"])],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_float_models_adapter_is_served(tmp_path, name, targets):
    (trained := adapted(build(name), targets, lora_alpha=8)).save_pretrained(tmp_path)
    base = quantize_model(build(name))
    without, expected = logits(base), logits(trained.eval())
    served = peft.PeftModel.from_pretrained(base, tmp_path)
    assert distance(logits(served), expected) < distance(without, expected) / 3


def test_training_saving_and_loading(tmp_path):
    save_model(quantize_model(tiny().bfloat16()), tmp_path / "base")
    model = adapted(load_model(tmp_path / "base"), init_lora_weights=True)
    options = {"max_steps": 4, "learning_rate": 0.02, "save_steps": 4, "report_to": []}
    arguments = transformers.TrainingArguments(
        tmp_path, gradient_checkpointing=True, use_cpu=True, **options
    )
    before = model(IDS, labels=IDS).loss.item()
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}]
    ).train()
    assert model.eval()(IDS, labels=IDS).loss < before
    model.save_pretrained(tmp_path / "adapter")
    for folder in ("adapter", "checkpoint-4"):
        loaded = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), tmp_path / folder)
        assert torch.equal(logits(loaded), logits(model))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(load_model(tmp_path / "base")))


@pytest.mark.parametrize("order", ["quantized first", "adapted first", "transformers' own"])
def test_save_pretrained_writes_the_adapter(tmp_path, order):
    floats = tiny()
    base = quantize_model(copy.deepcopy(floats))
    if order == "transformers' own":
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        (model := quantize_model(floats)).add_adapter(config)
    elif order == "adapted first":
        model = quantize_model(adapted(floats))
        assert len(names_of(model, Fp8Linear)) == 14
        reasons = {why for name, why in skipped_layers(model).items() if "lora_" in name}
        assert reasons == {"it is an adapter"}
    else:
        model = adapted(quantize_model(floats))
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    twin = copy.deepcopy(base)
    twin.load_adapter(tmp_path)
    for loaded in (twin, peft.PeftModel.from_pretrained(base, tmp_path)):
        assert torch.equal(logits(loaded), logits(model))
    with pytest.raises(ValueError, match="has an adapter; save that with save_pretrained"):
        save_model(twin, tmp_path / "whole")


@pytest.mark.parametrize("order", ["quantized first", "adapted first"])
def test_merging_is_refused(order):
    model = (
        adapted(quantize_model(tiny()))
        if order == "quantized first"
        else quantize_model(adapted(tiny()))
    )
    with pytest.raises(NotImplementedError, match="merge it into the float model"):
        model.merge_and_unload(safe_merge=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "DoraLinearVariant"), ({"init_lora_weights": "pissa"}, "is 'pissa'")],
)
def test_what_needs_the_float_weight_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        adapted(quantize_model(tiny()), **options)


def test_an_adapter_on_experts_is_not_dropped(tmp_path):
    adapted(tiny("Qwen3Moe"), target_parameters=["mlp.experts.down_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantized experts take none"):
        peft.PeftModel.from_pretrained(quantize_model(tiny("Qwen3Moe")), tmp_path)


@pytest.mark.parametrize("skip", [[], ["experts"]])
def test_a_mixture_of_experts_has_its_dense_layers_adapted(skip):
    model = quantize_model(tiny("DeepseekV3"), skip=["lm_head", *skip])
    dense = {name for name in names_of(model, Fp8Linear) if ".mlp." in name}
    model = adapted(model, ["gate_proj", "up_proj", "down_proj"] if skip else "all-linear")
    assert len(dense) == 6
    assert all(hasattr(model.get_base_model().get_submodule(name), "lora_A") for name in dense)
    assert gradients(model).abs().sum() > 0


@pytest.mark.parametrize("imports", ["peft, genai_ops", "genai_ops, peft"])
@pytest.mark.exhaustive
def test_either_may_be_imported_first(imports):
    code = f"""
import torch, {imports}
model = genai_ops.quantize_model(torch.nn.Sequential(torch.nn.Linear(4, 4)))
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
print(model.get_nb_trainable_parameters()[0])
"""
    assert run_python(code) == "64\n"


@pytest.mark.parametrize("saved", ["down_proj", "mlp"])
def test_modules_to_save_train_and_load(tmp_path, saved):
    floats, options = tiny(), {"modules_to_save": [saved]}
    base = quantize_model(copy.deepcopy(floats))
    model, floats = adapted(copy.deepcopy(base), **options), adapted(floats, **options)
    assert cosine(gradients(model), gradients(floats)) > 0.98
    floats.save_pretrained(tmp_path)
    assert distance(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(floats)) < 0.1


def test_targets_that_are_named_like_the_experts_parts():
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    models = (adapted(each, targets) for each in (tiny("Mixtral"), quantize_model(tiny("Mixtral"))))
    assert len({each.get_nb_trainable_parameters()[0] for each in models}) == 1
