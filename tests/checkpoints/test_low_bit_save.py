"""compressed-tensors reads the 4-bit and MX weights that we write, calibrated or not."""

import copy
import json

import pytest
import torch
import transformers

from architectures import build
from checkpoints.low_bit import LOW_BIT, write
from genai_ops import GenAIOpsConfig, load_model, quantize_model, save_model, skipped_layers
from genai_ops.cli import main
from genai_ops.nn import ALL_RECIPES, QuantizedLinear
from genai_ops.weights.recipes import FORMATS
from models import distance, logits, names_of, save_tokenizer, tiny

MIXED = [each for each in ALL_RECIPES if FORMATS[each].is_mixed]
IDS = torch.arange(3, 90, 7)[None]


def assert_transformers_reads(model, folder):
    save_model(model, folder)
    is_int4 = model.model.layers[0].mlp.up_proj.recipe == "int4"
    dtype = torch.float32 if is_int4 else torch.bfloat16  # It widens the others only to bf16.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        theirs(IDS)  # Its first call widens the weights.
    for name in names_of(model, QuantizedLinear):
        layer = model.get_submodule(name)
        rounding = 2**-8 * (layer.recipe == "nvfp4")
        read = theirs.get_submodule(name).weight.float()
        torch.testing.assert_close(read, layer.dequantize(), rtol=rounding, atol=0)


@pytest.mark.parametrize("recipe", MIXED)
def test_transformers_reads_each_recipe(tmp_path, recwarn, recipe):
    assert_transformers_reads(quantize_model(tiny(), recipe), tmp_path)
    assert any("only in bfloat16" in str(each.message) for each in recwarn) == (recipe != "int4")


@pytest.mark.parametrize("name", ["gptq", "gptq one group", "awq", "modelopt", "quark"])
def test_transformers_reads_what_came_from_another_format(tmp_path, name):
    write(tiny(), LOW_BIT[name], tmp_path / "theirs")
    assert_transformers_reads(load_model(tmp_path / "theirs"), tmp_path / "ours")


def test_zero_points_that_do_not_fill_their_last_word(tmp_path):
    values = write(
        tiny(num_key_value_heads=1, head_dim=12), LOW_BIT["compressed asymmetric"], tmp_path
    )
    name, model = "model.layers.0.self_attn.k_proj", load_model(tmp_path)
    assert values[name].shape == (12, 64)
    assert torch.equal(model.get_submodule(name).dequantize(), values[name])
    assert_transformers_reads(model, tmp_path)


def test_desc_act_is_saved_so_that_no_reader_takes_it_for_adjacent_groups(tmp_path):
    write(tiny(), LOW_BIT["gptq desc_act"], tmp_path)
    with pytest.warns(UserWarning, match="refuses the weight_g_idx"):
        save_model(load_model(tmp_path), tmp_path)
    with pytest.raises(ValueError, match="actorder"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_conv1d_keeps_its_codes(tmp_path):
    (floats := build("GPT2LMHeadModel")).save_pretrained(tmp_path / "float")
    with pytest.warns(UserWarning, match="reads a Conv1D such as .* only as floats"):
        save_model(model := quantize_model(floats, "int4"), tmp_path / "saved")
    assert main(["quantize", f"{tmp_path}/float", f"{tmp_path}/out", "--recipe=int4"]) == 0
    assert len(names_of(model, QuantizedLinear)) >= 4
    for folder in ("saved", "out"):
        assert torch.equal(logits(load_model(tmp_path / folder)), logits(model))


def test_experts_and_layers_that_do_not_fill_a_block_are_saved_as_floats(tmp_path):
    (floats := tiny("Qwen3Moe", head_dim=12, moe_intermediate_size=48)).save_pretrained(
        tmp_path / "float"
    )
    with pytest.warns(UserWarning, match="stay as they are"):
        model = quantize_model(floats, "int4")
    assert "down_proj's in_features is 48" in skipped_layers(model)["model.layers.0.mlp.experts"]
    with pytest.warns(UserWarning, match="takes the float experts of .* for packed ones"):
        save_model(model, tmp_path / "saved")
    assert main(["quantize", f"{tmp_path}/float", f"{tmp_path}/out", "--recipe=int4"]) == 0
    for folder in (tmp_path / "saved", tmp_path / "out"):
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        assert "model.layers.0.self_attn.o_proj" in config["ignore"]
        assert torch.equal(logits(load_model(folder)), logits(model))
    with pytest.raises(RuntimeError, match="conversion"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("recipe", MIXED)
def test_calibration_without_the_float_model(tmp_path, recipe):
    (floats := tiny()).save_pretrained(source := tmp_path / "float")
    model = load_model(source, recipe=recipe, calibration=iter([IDS]))
    plain = load_model(source, recipe=recipe)
    assert distance(logits(model), logits(floats)) < 0.7 * distance(logits(plain), logits(floats))
    # No quantized layer comes before this one, so it sees what it would in the float model.
    name, whole = "model.layers.0.self_attn.q_proj", copy.deepcopy(floats)
    quantize_model(whole, recipe, calibration=[IDS])
    assert torch.equal(*(each.get_submodule(name).dequantize() for each in (model, whole)))

    save_tokenizer(source)
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{each}" for each in IDS[0].tolist()))
    options = [f"--recipe={recipe}", f"--calibration={text}"]
    assert main(["quantize", str(source), str(tmp_path / "out"), *options]) == 0
    assert torch.equal(logits(load_model(tmp_path / "out")), logits(model))


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "HrmTextForCausalLM"])
def test_calibration_of_transposed_or_fused_weights_from_any_source(tmp_path, name):
    (floats := build(name)).save_pretrained(tmp_path)
    config, state = GenAIOpsConfig("int4", calibration=[IDS]), floats.state_dict()
    given = {"config": floats.config, "state_dict": state, "quantization_config": config}
    model, plain = (load_model(tmp_path, recipe="int4", calibration=each) for each in ([IDS], None))
    assert torch.equal(logits(type(floats).from_pretrained(None, **given)), logits(model))
    assert distance(logits(model), logits(floats)) < 0.7 * distance(logits(plain), logits(floats))
