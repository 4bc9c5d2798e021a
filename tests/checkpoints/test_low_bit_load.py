"""Each 4-bit and MX format gives its oracle's weights, and what we lack is refused by name."""

import re

import pytest
import torch
import transformers
from transformers import modeling_utils

from architectures import build
from checkpoints.formats import edit_json, edit_tensors
from checkpoints.low_bit import LOW_BIT, gptq, write
from genai_ops import GenAIOpsConfig, compat, load_model, quantize_model, save_model, skipped_layers
from genai_ops.nn import QuantizedLinear
from models import distance, logits, names_of, tiny

LAYER = "model.layers.1.mlp.up_proj"


@pytest.fixture
def from_pretrained(monkeypatch):
    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", modeling_utils.get_hf_quantizer)
    compat.install_in_transformers()
    return transformers.AutoModelForCausalLM.from_pretrained


def assert_weights(model, values, rounding=0):
    for name, weight in values.items():
        ours = model.get_submodule(name).dequantize()
        torch.testing.assert_close(ours, weight, rtol=rounding, atol=0)


@pytest.mark.parametrize("name", LOW_BIT)
@pytest.mark.filterwarnings("ignore:save_model.*weight_g_idx")
def test_each_format_gives_its_oracles_weights(from_pretrained, tmp_path, name):
    kind, floats = LOW_BIT[name], tiny(mlp_bias=True, tie_word_embeddings=True)
    floats.get_submodule(LAYER).bias.data.normal_(0, 0.1)
    values, model = write(floats, kind, tmp_path), load_model(tmp_path)
    assert set(names_of(model, QuantizedLinear)) == set(values)
    assert {model.get_submodule(each).recipe for each in values} == {kind.recipe}
    assert_weights(model, values, kind.rounding)
    for each, weight in values.items():
        floats.get_submodule(each).weight.data = weight
    # Each layer rounds its input, to 8 significant bits or to INT8.
    assert distance(logits(model), logits(floats)) < (0.03 if kind.recipe == "int8" else 2**-7)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    save_model(model, tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))


def test_mixed_precision(tmp_path):
    kinds = {"mlp": LOW_BIT["compressed nvfp4"], "q_proj": LOW_BIT["compressed w8a8"]}
    values = write(tiny(), LOW_BIT["compressed int4"], tmp_path, kinds)

    def mix(whole):
        config = whole["quantization_config"]
        config["config_groups"]["group_0"]["format"] = config["format"]
        for part, kind in kinds.items():
            own = {"targets": [f"re:.*{part}"], "format": kind.config["format"]}
            config["config_groups"][part] = kind.config["config_groups"]["group_0"] | own
        config["format"] = "mixed-precision"

    edit_json(tmp_path / "config.json", mix)
    assert_weights(model := load_model(tmp_path, activations="int8"), values, 2**-8)
    found = {(each.recipe, each.activations) for each in map(model.get_submodule, values)}
    assert found == {("int4", "int8"), ("nvfp4", "int8"), ("int8", None)}
    save_model(model, tmp_path)
    assert torch.equal(logits(load_model(tmp_path, activations="int8")), logits(model))


def configure(folder, change):
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


def test_gptq_with_settings_for_some_layers_and_a_format_beside_the_config(tmp_path):
    values = write(tiny(), gptq("gptq_v2"), tmp_path, {"mlp": gptq("gptq_v2", 16)})
    dynamic = {"-:.*head": {}, r"+:.*\.mlp\.": {"group_size": 16}}
    configure(tmp_path, lambda config: config.update(dynamic=dynamic))
    configure(tmp_path, lambda config: config.pop("checkpoint_format"))
    (tmp_path / "quantize_config.json").write_text('{"format": "gptq_v2"}')
    assert_weights(load_model(tmp_path), values)


def put(part, change):
    def edit(tensors):
        if (value := change(tensors.pop(f"{LAYER}.{part}", None))) is not None:
            tensors[f"{LAYER}.{part}"] = value.contiguous()

    return edit


def test_gptq_v1_wraps_a_stored_15_and_passes_over_a_bias_of_zeros(tmp_path):
    values = write(tiny(), LOW_BIT["gptq symmetric"], tmp_path)
    edit_tensors(tmp_path, put("bias", lambda _: torch.zeros(96).half()))
    edit_tensors(tmp_path, put("qzeros", lambda old: old | 15))  # Of every eighth output.
    with pytest.warns(UserWarning, match="some qzeros hold 15"):
        layer = load_model(tmp_path).get_submodule(LAYER)
    values[LAYER][::8] += 8 * layer.weight_scale[::8].float().repeat_interleave(32, 1)
    assert torch.equal(layer.dequantize(), values[LAYER])


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "qzeros", lambda _: None, "qzeros is missing"),
        ("gptq", "scales", lambda old: old.T, "[96, 2], but a weight of [96, 64] in groups of 32"),
        ("gptq", "scales", lambda old: old / 0, "scales holds inf"),
        ("gptq", "qweight", lambda old: old.short(), "qweight has dtype I16, but int4 needs I32"),
        ("gptq", "qweight", torch.flatten, "must be a matrix"),
        ("gptq", "bias", lambda _: torch.ones(96), "bias is not zero, but the layer has no bias"),
        ("gptq desc_act", "g_idx", lambda _: None, "g_idx is missing"),
        ("gptq desc_act", "g_idx", lambda old: old * 2, "does not put 32 input features in each"),
        (
            "gptq symmetric",
            "qzeros",
            lambda old: ~old,
            "zero points of checkpoint_format 'gptq_v2'",
        ),
        ("awq", "weight", lambda _: torch.ones(96, 64), "is another name for"),
        ("compressed int4", "weight_shape", lambda old: old - 1, "weight_shape is [95, 63], but"),
        ("compressed asymmetric", "weight_zero_point", lambda _: None, "zero_point is missing"),
        ("compressed g_idx", "weight_g_idx", lambda _: None, "weight_g_idx is missing"),
        ("compressed w4a8", "weight", lambda old: old + 8, "has values outside -8 to 7"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros_like, "0.0, which is no scale"),
        ("modelopt", "weight_scale_2", lambda _: None, "weight_scale_2 is missing"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(64), "is used by nothing"),
        ("quark", "weight_scale", lambda old: old | 255, "weight_scale holds nan"),
        ("quark", "weight_scale", lambda old: old.float(), "has dtype F32, but mxfp4 needs U8"),
    ],
)
def test_a_bad_tensor_is_named(from_pretrained, tmp_path, name, part, change, message):
    write(tiny(), LOW_BIT[name], tmp_path)
    edit_tensors(tmp_path, put(part, change))
    for load in (load_model, from_pretrained):
        with pytest.raises(ValueError, match=f"{LAYER}.*{re.escape(message)}"):
            load(tmp_path)


def test_codes_of_another_shape_or_layout_are_named(tmp_path):
    write(tiny(), LOW_BIT["gptq"], tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(intermediate_size=128))
    with pytest.raises(ValueError, match=r"unpacks to shape \[64, 96\], but the model needs"):
        load_model(tmp_path)
    configure(tmp_path, lambda config: config.update(LOW_BIT["compressed int4"].config))
    with pytest.raises(ValueError, match=r"qweight is there, but .* calls for weight_packed"):
        load_model(tmp_path)
    configure(tmp_path, lambda config: config.update(quant_method="fbgemm_fp8"))
    with pytest.raises(ValueError, match=r"qweight is packed, but config\.json gives it no"):
        load_model(tmp_path)


def in_the_group(name, **weights):
    config = LOW_BIT[name].config
    group = config["config_groups"]["group_0"]
    return config | {"config_groups": {"0": group | {"weights": group["weights"] | weights}}}


GPTQ, AWQ = LOW_BIT["gptq"].config, LOW_BIT["awq"].config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *((GPTQ | {"bits": bits}, f"bits is {bits}") for bits in (2, 3, 8)),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, "bits is 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "but format is 'gptq_v2'"),
        (GPTQ | {"group_size": 24}, "group_size is 24, but must be -1 or a multiple of 16"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits is 8"),
        *((in_the_group("compressed int4", num_bits=n), f"num_bits is {n}") for n in (3, 8)),
        (in_the_group("compressed w8a8", symmetric=False), "symmetric is False"),
        (in_the_group("compressed mxfp8", num_bits=6), "num_bits is 6"),
        (in_the_group("compressed nvfp4", group_size=32), "group_size is 32, but for nvfp4"),
        (LOW_BIT["compressed int4"].config | {"format": "marlin-24"}, "'marlin-24'"),
        (LOW_BIT["compressed int4"].config | {"format": "dense"}, "format is 'dense'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_method": "quark", "global_quant_config": {"weight": [{}, {}]}}, "several stages"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"load_in_4bit": True}, "quant_method is 'bitsandbytes'"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_by_name(tmp_path, config, message):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda whole: whole.update(quantization_config=config))
    with pytest.raises(ValueError, match=r"config\.json: .*" + re.escape(message)):
        load_model(tmp_path)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ValueError, match=r"GGUF.* is not supported"):
            load_model(path)


@pytest.mark.parametrize(
    ("family", "name"),
    [("Qwen3Moe", "gptq desc_act"), ("Mixtral", "awq"), ("Qwen3Moe", "compressed mxfp8")],
)
def test_experts_keep_their_codes(tmp_path, family, name):
    values = write(tiny(family), LOW_BIT[name], tmp_path)
    model = load_model(tmp_path)
    experts = model.model.layers[1].mlp.experts
    own = {
        key.rpartition(".")[2]: each
        for key, each in values.items()
        if re.search(r"\.1\..*\.3\.", key)
    }
    gate, up, down = map(
        own.get, ("w1", "w3", "w2") if "w1" in own else ("gate_proj", "up_proj", "down_proj")
    )
    for held, expected in zip(experts.projections(), (gate, up, down), strict=True):
        assert torch.equal(held.dequantize()[3], expected)
    x, chosen = torch.randn(3, 64), torch.full((3, 1), 3)
    expected = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    assert distance(experts(x, chosen, torch.ones(3, 1)), expected) < 2**-6
    assert len(names_of(model, QuantizedLinear)) == 8


def test_a_conv1d_runs_quantized_or_is_widened_the_right_way_round(tmp_path):
    values = write(build("GPT2LMHeadModel"), LOW_BIT["gptq desc_act"], tmp_path)
    with pytest.warns(UserWarning, match="are widened"):
        model = load_model(tmp_path, skip=["h.0"])
    for name, weight in values.items():
        layer = model.get_submodule(name)
        assert torch.equal(layer.weight.T if ".h.0." in name else layer.dequantize(), weight)


def test_a_layer_whose_width_fits_no_kernel_is_widened(tmp_path):
    values = write(tiny(intermediate_size=40), LOW_BIT["compressed channel"], tmp_path)
    with pytest.warns(UserWarning, match="are widened"):
        model = load_model(tmp_path)
    name = "model.layers.0.mlp.down_proj"
    assert torch.equal(model.get_submodule(name).weight, values[name])
    assert skipped_layers(model)[name] == "in_features is not a multiple of 16"


@pytest.mark.parametrize("name", ["gptq desc_act", "modelopt"])
def test_layers_that_are_stored_fused_keep_their_codes(tmp_path, name):
    values = write(build("HrmTextForCausalLM"), LOW_BIT[name], tmp_path)
    fused = next(each for each in values if each.endswith("gate_up_proj"))
    mlp = load_model(tmp_path).get_submodule(fused.rpartition(".")[0])
    weight = torch.cat([mlp.gate_proj.dequantize(), mlp.up_proj.dequantize()])
    torch.testing.assert_close(weight, values[fused], rtol=LOW_BIT[name].rounding, atol=0)


def test_int8_activations(from_pretrained, tmp_path):
    (floats := tiny()).save_pretrained(source := tmp_path / "float")
    expected = logits(quantize_model(floats, "int4", activations="int8"))
    save_model(floats, saved := tmp_path / "int4")
    for model in (
        load_model(saved, activations="int8"),
        load_model(source, recipe="int4", activations="int8"),
        from_pretrained(saved, quantization_config=GenAIOpsConfig(None, activations="int8")),
        from_pretrained(source, quantization_config=GenAIOpsConfig("int4", activations="int8")),
    ):
        assert torch.equal(logits(model), expected)
    assert not torch.equal(logits(load_model(saved)), expected)
    with pytest.raises(ValueError, match="activations is 'fp8', but must be one of"):
        load_model(saved, activations="fp8")
    with pytest.raises(ValueError, match="load_model: activations is 'int8', but with the mxfp8"):
        load_model(source, recipe="mxfp8", activations="int8")
    save_model(quantize_model(tiny(), "mxfp8"), saved)
    assert names_of(load_model(saved, activations="bf16"), QuantizedLinear)
    with pytest.raises(ValueError, match="activations is 'int8', but with the mxfp8 recipe"):
        load_model(saved, activations="int8")


def test_another_tools_quantize_config_is_not_taken_for_gptqs(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"per_channel": true}')
    assert names_of(load_model(tmp_path, recipe="int4"), QuantizedLinear)
