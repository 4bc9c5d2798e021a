"""Every format loads, every scale is applied, and every fault is named."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from architectures import build
from checkpoints.formats import FIXED, FORMATS, INDEX, SHARDS, edit_json, edit_tensors, write
from genai_ops import load_model, quantize_model, save_model, skipped_layers
from genai_ops.checkpoints import schemes, skeleton
from genai_ops.checkpoints.files import Tensors
from genai_ops.checkpoints.load import Loader
from genai_ops.nn import Fp8Experts, Fp8Linear
from models import MOE_FAMILIES, distance, logits, names_of, tiny
from support import E4M3

LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("name", FORMATS)
def test_each_layer_computes_what_its_format_says(tmp_path, name):
    kind, floats = (
        FORMATS[name],
        tiny(hidden_size=256, intermediate_size=576, mlp_bias=True, tie_word_embeddings=True),
    )
    for (
        parameter
    ) in floats.parameters():  # So that each block has its own scale, and there is a bias.
        parameter.data += 0.01 * torch.randn(parameter.shape) * torch.rand(parameter.shape[-1]) ** 8
    values = write(floats, kind, tmp_path)
    model = load_model(tmp_path)
    assert {name for name, each in model.named_modules() if type(each) is Fp8Linear} == set(values)
    for name, weight in values.items():
        x, bias = torch.randn(3, weight.shape[1]), floats.get_submodule(name).bias
        expected = torch.nn.functional.linear(kind.input_of(x), weight, bias).detach()
        assert distance(model.get_submodule(name)(x), expected) < 1e-5
        floats.get_submodule(name).weight.data = weight
        floats.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs: kind.input_of(*inputs)
        )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert distance(logits(model), logits(floats)) < 0.03

    save_model(model, tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("name", ["deepseek", "compressed dynamic", "modelopt"])
def test_experts_run_as_one_call(tmp_path, family, name):
    floats = tiny(family)
    write(floats, FORMATS[name], tmp_path)
    model = load_model(tmp_path)
    ours, theirs = (each.model.layers[1].mlp.experts for each in (model, floats))
    inputs = torch.randn(12, 64) / 2, torch.rand(12, 4).argsort()[:, :2], torch.rand(12, 2)
    with torch.profiler.profile() as profile:
        assert distance(ours(*inputs), theirs(*inputs).detach()) < 0.1
    assert type(ours) is Fp8Experts
    assert [each.name for each in profile.events() if "genai" in each.name] == [
        "genai_ops::fused_moe"
    ]
    assert distance(logits(model), logits(floats)) < 0.1


def test_the_order_of_a_checkpoints_dtype_and_the_callers(tmp_path):
    write(tiny().half(), FORMATS["fbgemm"], tmp_path)
    assert load_model(tmp_path).dtype == torch.float16
    model = load_model(str(tmp_path), dtype=torch.bfloat16)
    assert (model.dtype, model.training, model.model.rotary_emb.inv_freq.dtype) == (
        torch.bfloat16,
        False,
        torch.float32,
    )
    assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (
        1,
        5,
    )


def put(name, value):
    return lambda tensors: tensors.update(
        {name: value(tensors.get(name)) if callable(value) else value}
    )


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (
            "deepseek",
            lambda t: t.pop(f"{LAYER}.weight_scale_inv"),
            f"{LAYER}.weight_scale_inv and {LAYER}.weight_scale are missing",
        ),
        ("quark", lambda t: t.pop(f"{LAYER}.input_scale"), f"{LAYER}.input_scale is missing"),
        ("fbgemm", lambda t: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        (
            "fbgemm",
            put(f"{LAYER}.weight_scale", torch.ones(1, 96)),
            f"{LAYER}.weight_scale has shape [1, 96], but a weight of [96, 64] needs [96, 1]",
        ),
        ("fbgemm", put(f"{LAYER}.weight_scale", torch.ones(1)), "has shape [1], but"),
        (
            "quark",
            put(f"{LAYER}.input_scale", torch.ones(2)),
            "input_scale has shape [2], but must be one value",
        ),
        (
            "quark",
            put(f"{LAYER}.input_scale", torch.zeros(1)),
            "input_scale holds 0.0, which is no scale",
        ),
        ("fbgemm", put(f"{LAYER}.weight_scale", lambda old: old / 0), "weight_scale holds inf"),
        ("fbgemm", put(f"{LAYER}.weight_scale", lambda old: old.int()), "has dtype torch.int32"),
        (
            "deepseek e8m0 bytes",
            put(f"{LAYER}.weight_scale_inv", lambda old: old | 255),
            "weight_scale_inv holds nan",
        ),
        (
            "fbgemm",
            put(f"{LAYER}.weight", lambda old: old[1:]),
            f"{LAYER}.weight has shape [95, 64], but the model needs [96, 64]",
        ),
        (
            "fbgemm",
            put(f"{LAYER}.weight", lambda old: old.float()),
            f"{LAYER}.weight_scale is used by nothing",
        ),
        (
            "fbgemm",
            put("lm_head.weight_scale", torch.ones(100, 1)),
            "lm_head.weight_scale is used by nothing",
        ),
        (
            "fbgemm",
            put(f"{LAYER}.input_scale", torch.ones(1)),
            f"{LAYER}.input_scale is used by nothing",
        ),
        (
            "deepseek",
            put(f"{LAYER}.weight_scale", torch.ones(1, 1)),
            f"{LAYER}.weight_scale is used by nothing",
        ),
        (
            "compressed dynamic",
            put(f"{LAYER}.weight_zero_point", torch.ones(96, 1)),
            "weight_zero_point is not zero",
        ),
        (
            "compressed dynamic",
            put("lm_head.weight", lambda old: old.to(E4M3)),
            "lm_head.weight is FP8, but config.json does not quantize it",
        ),
        ("fbgemm", put("v_head.0.weight", torch.ones(1)), "pass ignore=['v_head.*.*']"),
        (
            "fbgemm",
            put("lm_head.weight", lambda old: old.char()),
            "lm_head.weight has dtype torch.int8",
        ),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, kind, change, message):
    write(tiny(), FORMATS[kind], tmp_path)
    edit_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_model(tmp_path)


def test_a_cache_scale_is_left_unused_only_on_request(tmp_path):
    write(tiny(), FORMATS["modelopt"], tmp_path)
    expected = logits(load_model(tmp_path))
    for name in ("k_proj.k_scale", "v_proj.output_scale"):
        edit_tensors(tmp_path, put(f"model.layers.0.self_attn.{name}", torch.ones(())))
    patterns = ["*.k_scale", "*.v_proj.output_scale"]
    with pytest.raises(ValueError, match=re.escape(f"pass ignore={patterns}")):
        load_model(tmp_path)
    assert torch.equal(logits(load_model(tmp_path, ignore=patterns)), expected)
    # Following such advice for a weight's scale would give wrong numbers.
    edit_tensors(tmp_path, put("lm_head.weight_scale", torch.ones(())))
    with pytest.raises(ValueError, match=r"weight is not quantized, or has another scale$"):
        load_model(tmp_path, ignore=patterns)


def test_an_fp8_embedding_is_widened_with_its_scale(tmp_path):
    write(tiny(), FORMATS["fbgemm"], tmp_path)
    name = "model.embed_tokens.weight"
    edit_tensors(
        tmp_path,
        lambda t: t.update(
            {name: torch.ones(100, 64).to(E4M3), f"{name}_scale": torch.full((100, 1), 3.0)}
        ),
    )
    with pytest.warns(UserWarning, match="are widened"):
        assert load_model(tmp_path).get_parameter(name).unique().tolist() == [3]


def group(config):
    return config["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (
            "fbgemm",
            lambda c: c.update(quant_method="hqq"),
            "quant_method is 'hqq', but must be one of",
        ),
        ("fbgemm", lambda c: c.update(activation_scale_ub="1e3"), "activation_scale_ub is '1e3'"),
        (
            "deepseek",
            lambda c: c.update(weight_block_size=[128, 32]),
            "their K must be a multiple of 64",
        ),
        ("modelopt rows", lambda c: c.update(quant_algo="MXFP6"), "quant_algo is 'MXFP6'"),
        (
            "quark",
            lambda c: c["global_quant_config"]["weight"].update(dtype="int3"),
            "dtype is 'int3'",
        ),
        (
            "compressed dynamic",
            lambda c: c.update(format="pack-quantized"),
            "format is 'pack-quantized'",
        ),
        ("compressed dynamic", lambda c: group(c)["weights"].update(type="nf"), "type is 'nf'"),
        (
            "compressed dynamic",
            lambda c: group(c)["weights"].update(strategy="group"),
            "strategy is 'group'",
        ),
        (
            "compressed dynamic",
            lambda c: group(c).update(output_activations={"num_bits": 8}),
            "output_activations is {",
        ),
        ("compressed dynamic", lambda c: group(c).pop("weights"), "has no 'weights'"),
        ("compressed dynamic", lambda c: c.update(ignore=["re:("]), "unknown scheme"),
        ("compressed dynamic", lambda c: c.update(config_groups=[1]), "unknown scheme"),
    ],
)
def test_an_unknown_scheme_names_the_file(tmp_path, kind, change, message):
    write(tiny(), FORMATS[kind], tmp_path)
    edit_json(tmp_path / "config.json", lambda config: change(config["quantization_config"]))
    with pytest.raises(ValueError, match=r"config\.json: .*" + re.escape(message)):
        load_model(tmp_path)


def point_at(target):
    return lambda folder: edit_json(
        folder / INDEX, lambda index: index["weight_map"].update({"lm_head.weight": target})
    )


def cut(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *[(cut(SHARDS[0], size), f"{SHARDS[0]}: it is cut short") for size in (0, 5, 100, -1)],
        (lambda folder: (folder / SHARDS[1]).unlink(), f"{SHARDS[1]}: the shard is missing"),
        (
            lambda folder: (folder / INDEX).rename(folder / "pytorch_model.bin"),
            "pickled weights are never read",
        ),
        *[
            (point_at(path), "outside its folder")
            for path in (f"../{SHARDS[0]}", f"/{SHARDS[0]}", "a/../../b", 3)
        ],
        (cut(INDEX, 20), f"{INDEX}: it is not JSON"),
        (cut("config.json", 20), "config.json: it is not JSON"),
        (
            lambda folder: edit_json(folder / "config.json", lambda c: c.update(model_type="mine")),
            "config.json: transformers cannot build it",
        ),
        (
            lambda folder: edit_json(
                folder / "config.json", lambda c: c.pop("quantization_config")
            ),
            "pass a recipe to quantize it",
        ),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    write(tiny(), FORMATS["fbgemm"], tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_model(tmp_path)


def ct(change):
    return "compressed dynamic", change


def nest(config):
    inner = config.pop("quantization_config")
    sparsity = {"format": "dense", "sparsity_structure": "0:0"}
    config["compression_config"] = {"quantization_config": inner, "sparsity_config": sparsity}


def inner(change):
    return lambda config: change(config["quantization_config"])


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ct(inner(lambda c: c.update(config_groups={"FP8_DYNAMIC": ["Linear"]}))),
        ct(inner(lambda c: c.update(ignore=None, kv_cache_scheme=None, sparsity_config={}))),
        ct(inner(lambda c: c.update(format="naive-quantized", version="0.5.0"))),
        ct(inner(lambda c: c.pop("format"))),
        ct(inner(lambda c: group(c)["weights"].update(type="FLOAT", strategy="CHANNEL"))),
        ct(inner(lambda c: group(c)["weights"].update(strategy=None, group_size=-1))),
        ct(inner(lambda c: group(c).update(targets=["re:.*_proj"]))),
        ct(nest),
        (
            "compressed blocks",
            inner(lambda c: group(c)["weights"].update(block_structure="128x128")),
        ),
        ("compressed static", inner(lambda c: group(c)["weights"].pop("strategy"))),
        ("deepseek", inner(lambda c: c.pop("weight_block_size"))),
        ("deepseek", inner(lambda c: c.update(activation_scheme="Dynamic", fmt="e4m3"))),
    ],
)
def test_other_spellings_of_a_config(tmp_path, kind, change):
    write(tiny(intermediate_size=200), FORMATS[kind], tmp_path)
    expected = logits(load_model(tmp_path))
    edit_json(tmp_path / "config.json", change)
    assert torch.equal(logits(load_model(tmp_path)), expected)


@pytest.mark.parametrize("value", [3, "fp8", [1], {"quant_method": ["fp8"]}, {"config_groups": 1}])
def test_a_config_of_the_wrong_type(tmp_path, value):
    write(tiny(), FORMATS["fbgemm"], tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=value))
    with pytest.raises(ValueError, match=r"config\.json: its quantization"):
        load_model(tmp_path)


def test_overlapping_targets_get_the_scheme_that_compressed_tensors_picks(tmp_path):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    def overlap(config):
        first = group(config) | {"targets": ["re:model.*_proj"]}
        second = first | {"targets": ["re:.*mlp.*_proj"], "input_activations": None}
        config["config_groups"] = {"group_0": first, "group_1": second}
        apply_quantization_config(floats, QuantizationConfig(**config))

    write(floats := tiny(), FORMATS["compressed dynamic"], tmp_path)
    edit_json(tmp_path / "config.json", inner(overlap))
    model = load_model(tmp_path)
    ours = {name: model.get_submodule(name).recipe for name in names_of(model, Fp8Linear)}
    schemes = {name: floats.get_submodule(name).quantization_scheme for name in ours}
    assert ours == {
        n: "rowwise" if s.input_activations else "weight-only" for n, s in schemes.items()
    }
    assert len(set(ours.values())) == 2


def test_weights_that_their_writer_left_unrounded(tmp_path):
    values = write(tiny(), FORMATS["compressed dynamic"], tmp_path)
    expected = logits(load_model(tmp_path))
    edit_tensors(tmp_path, lambda t: t.update({f"{n}.weight": w * 1.01 for n, w in values.items()}))
    edit_json(tmp_path / "config.json", inner(lambda c: c.update(quantization_status="frozen")))
    assert torch.equal(logits(load_model(tmp_path)), expected)


@pytest.mark.parametrize("name", ["activation_scale", "act_scale"])
def test_other_names_for_a_scale(tmp_path, name):
    def rename(tensors):
        for old in [each for each in tensors if each.endswith("input_scale")]:
            tensors[old.replace("input_scale", name)] = tensors.pop(old)

    write(tiny("Ministral", head_dim=16), FORMATS["fp8 static"], tmp_path)
    expected = logits(load_model(tmp_path))
    edit_tensors(tmp_path, rename)
    assert (model := load_model(tmp_path)).get_submodule(LAYER).input_scale.item() == FIXED
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("recipe", [None, "rowwise"])
def test_a_tied_head_that_is_stored_too_is_held_once(tmp_path, recipe):
    floats = tiny(tie_word_embeddings=True)
    (floats if recipe else quantize_model(floats)).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors", backend="pread")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    model = load_model(tmp_path, recipe=recipe)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("name", ["fbgemm", "deepseek", "quark", "fp8 static"])
def test_layers_that_are_stored_fused_keep_their_codes(tmp_path, name):
    floats = build("HrmTextForCausalLM")
    values, model = write(floats, FORMATS[name], tmp_path), load_model(tmp_path)
    fused = next(each for each in values if each.endswith("gate_up_proj"))
    mlp = model.get_submodule(fused.rpartition(".")[0])
    weight = torch.cat([mlp.gate_proj.dequantize(), mlp.up_proj.dequantize()])
    assert torch.equal(weight, values[fused])


def test_a_quantized_layer_whose_parent_reads_it_is_widened(tmp_path):
    floats = build("JambaForCausalLM")
    values = write(floats, FORMATS["quark"], tmp_path)
    with pytest.raises(
        ValueError, match=r"cannot run quantized; pass ignore=\['\*\.dt_proj\.input"
    ):
        load_model(tmp_path)
    with pytest.warns(UserWarning, match="are widened"):
        model = load_model(tmp_path, ignore="*.input_scale")
    name = "model.layers.0.mamba.dt_proj"
    assert torch.equal(model.get_submodule(name).weight, values[name])
    assert "its weight is read by" in skipped_layers(model)[name]


def test_a_model_does_not_change_with_its_file(tmp_path):
    save_model(quantize_model(tiny()), tmp_path)
    expected = logits(model := load_model(tmp_path))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(10**6))
    assert torch.equal(logits(model), expected)


def test_the_released_loader_fills_a_skeleton(tmp_path):
    save_model(model := quantize_model(tiny()), tmp_path)
    empty = skeleton.build(tmp_path, None, cpu := torch.device("cpu"))
    for step in Loader(empty, Tensors(tmp_path), cpu, schemes.read(tmp_path), None, ()).plan(
        tmp_path, []
    ):
        step()
    assert torch.equal(logits(empty), logits(model))
