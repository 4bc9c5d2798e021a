"""Transformers' own entry points run on our kernels, when asked to and only then."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, modeling_utils

import architectures
from checkpoints.formats import FORMATS, edit_json, edit_tensors, write
from genai_ops import GenAIOpsConfig, compat, load_model, quantize_model, save_model, skipped_layers
from genai_ops.nn import ALL_RECIPES, Fp8Linear
from genai_ops.nn.convert import is_quantized
from models import distance, logits, names_of, save_tokenizer, tiny
from support import run_python


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", modeling_utils.get_hf_quantizer)
    compat.install_in_transformers()
    compat.install_in_transformers()


def streamed(folder, *args, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, quantization_config=GenAIOpsConfig(*args), **options)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_float_model_is_quantized_as_it_loads(tmp_path, recipe):
    (floats := tiny(attention_bias=True)).save_pretrained(tmp_path, max_shard_size="50KB")
    model, report = streamed(tmp_path, recipe, ["lm_head", "layers.0"], output_loading_info=True)
    assert not any(report.values())
    expected = logits(quantize_model(floats, recipe, ["lm_head", "layers.0"]))
    assert skipped_layers(model) == skipped_layers(floats)
    model.save_pretrained(tmp_path / "out")
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), load_model(tmp_path / "out")
    for each in (model, *copies):
        assert torch.equal(logits(each), expected)
        assert each.num_parameters() == tiny(attention_bias=True).num_parameters()


def test_weights_that_are_not_in_safetensors(tmp_path):
    floats = tiny("Qwen3Moe")
    floats.config.save_pretrained(tmp_path)
    torch.save(floats.state_dict(), tmp_path / "pytorch_model.bin")
    given = {"kind": type(floats), "config": floats.config, "state_dict": floats.state_dict()}
    models = streamed(tmp_path), streamed(None, **given)
    assert all(
        torch.equal(logits(each), logits(quantize_model(copy.deepcopy(floats)))) for each in models
    )


def test_a_model_is_freed_without_the_collector(tmp_path):
    tiny().save_pretrained(tmp_path)
    gc.disable()
    try:
        model = streamed(tmp_path)
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.packed_weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", FORMATS)
def test_once_installed_every_format_runs_on_our_kernels(installed, tmp_path, name):
    write(tiny(), FORMATS[name], tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert len(names_of(model, Fp8Linear)) == 14
    assert torch.equal(logits(model), logits(load_model(tmp_path)))


def test_a_pipeline_and_other_heads(installed, tmp_path):
    save_model(quantize_model(tiny()), tmp_path)
    save_tokenizer(tmp_path)
    chat = transformers.pipeline("text-generation", tmp_path)
    assert chat("w5 w6", max_new_tokens=2)[0]["generated_text"].startswith("w5 w6")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for model in (chat.model, classifier, AutoModel.from_pretrained(tmp_path)):
        assert len(names_of(model, Fp8Linear)) == 14


def test_what_is_not_ours_is_left_alone(installed, tmp_path):
    tiny().save_pretrained(tmp_path / "float")
    assert not hasattr(AutoModelForCausalLM.from_pretrained(tmp_path / "float"), "hf_quantizer")
    save_model(quantize_model(tiny()), tmp_path)
    widening = transformers.CompressedTensorsConfig(dequantize=True)
    with pytest.warns(UserWarning, match="You passed `quantization_config`"):
        assert not is_quantized(
            AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=widening)
        )
    group = {"targets": ["Linear"], "weights": {"num_bits": 2}}
    two_bits = {"quant_method": "compressed-tensors", "config_groups": {"0": group}}
    edit_json(tmp_path / "float/config.json", lambda c: c.update(quantization_config=two_bits))
    with pytest.warns(UserWarning, match="leaves this model to transformers: .*num_bits is 2"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    assert type(model.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale"), "weight_scale are missing"),
        (lambda t: t.update({"lm_head.weight_scale": torch.ones(1)}), "is used by nothing"),
    ],
)
def test_the_errors_stay_strict(installed, tmp_path, change, message):
    write(tiny(), FORMATS["fbgemm"], tmp_path)
    edit_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_importing_changes_nothing_and_imports_no_transformers(tmp_path):
    save_model(quantize_model(tiny()), tmp_path)
    code = f"""
import sys, genai_ops
print("transformers" in sys.modules)
import transformers
genai_ops.GenAIOpsConfig
print(type(transformers.AutoModelForCausalLM.from_pretrained("{tmp_path}").hf_quantizer).__name__)
"""
    assert run_python(code).split() == ["False", "CompressedTensorsHfQuantizer"]


def test_load_model_passes_options_on(tmp_path):
    save_model(model := quantize_model(tiny()), tmp_path)
    options = {"attn_implementation": "eager", "device_map": "auto", "use_cache": False}
    loaded = load_model(tmp_path, **options)
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert distance(logits(loaded), logits(model)) < 0.02
    assert loaded.half().dtype == torch.float16


def test_offloading(tmp_path):
    save_model(model := quantize_model(tiny()), tmp_path)
    options = {"offload_folder": tmp_path / "offload"}
    loaded = load_model(tmp_path, device_map={"model": "cpu", "lm_head": "disk"}, **options)
    assert torch.equal(logits(loaded), logits(model))
    with pytest.raises(ValueError, match=r"device_map offloads model\.layers\.0.* to 'disk'"):
        load_model(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fp7"}, "recipe is 'fp7'"),
        ({"skip": [1]}, "skip must hold names"),
        ({"recipe": "weight-only", "calibration": []}, "does not quantize them"),
    ],
)
def test_a_bad_config(options, message):
    with pytest.raises((TypeError, ValueError), match=f"GenAIOpsConfig: .*{message}"):
        GenAIOpsConfig(**options)


@torch.no_grad()
@pytest.mark.filterwarnings("error:.*reads the weight")
def test_a_model_that_sees_images(installed, tmp_path):
    floats = architectures.build("LlavaForConditionalGeneration")
    floats.save_pretrained(tmp_path / "float")
    ids = torch.tensor([[1, *[floats.config.image_token_id] * 49, 5]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 224, 224)}
    model = streamed(tmp_path / "float", kind=transformers.AutoModelForImageTextToText)
    assert any("vision_tower" in name for name in names_of(model, Fp8Linear))
    assert distance(expected := model(**inputs).logits, floats(**inputs).logits) < 0.15
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(type(floats).from_pretrained(tmp_path / "out")(**inputs).logits, expected)


def test_an_embedder_with_a_dense_head(installed, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    config = transformers.BertConfig(
        vocab_size=100, hidden_size=48, num_hidden_layers=1, intermediate_size=64
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    (first := modules.Transformer(str(tmp_path))).tokenizer.pad_token = "w0"
    model = quantize_model(
        SentenceTransformer(modules=[first, modules.Pooling(48), modules.Dense(48, 8)])
    )
    model.save(str(tmp_path / "out"), create_model_card=False)
    loaded = SentenceTransformer(str(tmp_path / "out"))
    assert is_quantized(loaded)
    assert (loaded.encode("w3 w4") == model.encode("w3 w4")).all()


@pytest.mark.filterwarnings("ignore:save_model")
@pytest.mark.parametrize("size", ["1GB", "100KB"])
def test_weights_that_transformers_has_saved_again_are_floats(installed, tmp_path, size):
    quantize_model(architectures.build("GPT2LMHeadModel")).save_pretrained(
        tmp_path, max_shard_size=size
    )
    assert is_quantized(AutoModelForCausalLM.from_pretrained(tmp_path))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    AutoModelForCausalLM.from_config(config).save_pretrained(
        again := tmp_path / "again", max_shard_size=size
    )
    assert not is_quantized(AutoModelForCausalLM.from_pretrained(again))
    assert load_model(again, recipe="int8").transformer.h[0].mlp.c_fc.recipe == "int8"


def test_a_loaded_models_config_builds_a_float_model(tmp_path):
    save_model(quantize_model(tiny()), tmp_path)
    config = load_model(tmp_path, dtype="float32").config
    AutoModelForCausalLM.from_config(config).save_pretrained(floats := tmp_path / "float")
    assert not is_quantized(AutoModelForCausalLM.from_pretrained(floats, config=config))
    assert is_quantized(
        AutoModelForCausalLM.from_pretrained(floats, config=streamed(floats).config)
    )


def test_skip_and_recipe_on_a_quantized_checkpoint(installed, tmp_path):
    write(floats := tiny("Qwen3Moe"), FORMATS["quark"], tmp_path)
    with pytest.warns(UserWarning, match="are widened"):
        model = load_model(tmp_path, skip=["experts", "q_proj"])
    reasons = set(skipped_layers(model).values())
    assert reasons == {
        "skip has 'experts'",
        "skip has 'q_proj'",
        "the checkpoint holds it as floats",
    }
    assert distance(logits(model), logits(floats)) < 0.1
    with pytest.warns(UserWarning, match="keeps its own scheme in place of 'int8'"):
        streamed(tmp_path, "int8")
