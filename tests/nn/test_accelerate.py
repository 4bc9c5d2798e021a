"""`accelerate` changes a model's speed, and nothing else that a caller can see."""

import copy
import functools
import gc
import logging
import pickle
import weakref
from collections import Counter

import pytest
import torch
import transformers
from torch.nn.utils import parametrize
from transformers.models.llama import modeling_llama

import genai_ops
from genai_ops import _core
from genai_ops.nn import ALL_RECIPES, QuantizedLinear, known_blocks, sdpa
from models import tiny
from support import BF16, FLOATS, assert_same, name_of

IDS = torch.randint(100, (2, 9), generator=torch.Generator().manual_seed(0))
FUSED = {"_attention_inputs": 2, "_block_output": 2}


def pair(family="Llama", recipe="rowwise", dtype=BF16, **options):
    """A model whose every tensor matters to its logits, and an accelerated copy."""
    model = tiny(family, **{"num_key_value_heads": 2} | options)
    for weight in model.parameters():
        weight.data.normal_(*((1, 0.3) if weight.dim() == 1 else (0, 0.12)))
    model = model.to(dtype).requires_grad_(False)
    model = genai_ops.quantize_model(model, recipe) if recipe else model
    return model, genai_ops.accelerate(copy.deepcopy(model))


def assert_alike(actual, expected):
    """A last bit can change a code, which later layers carry along. Most tokens have none."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    errors = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.median() < 0.02
    assert errors.max() < 0.2


@pytest.fixture
def counted(monkeypatch):
    """Runs a model, and gives its logits and how often each fused op ran."""
    counts = Counter()
    for name in FUSED:

        def counting(*arguments, name=name, kernel=getattr(_core, name)):  # noqa: B008
            counts[name] += 1
            return kernel(*arguments)

        monkeypatch.setattr(_core, name, counting)

    @torch.no_grad()
    def run(model, ids=IDS, **options):
        counts.clear()
        return model(ids, **options).logits, dict(counts)

    return run


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("recipe", [each for each in ALL_RECIPES if each != "tensorwise"])
def test_every_recipe(counted, recipe, dtype):
    plain, fused = pair(recipe=recipe, dtype=dtype, attention_bias=True, mlp_bias=True)
    logits, counts = counted(fused)
    assert_alike(logits, plain(IDS).logits)
    assert (counts, genai_ops.unfused_blocks(fused)) == (FUSED, {})
    assert_same(fused(IDS).logits, logits)  # With gradients enabled, it takes another way there.


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"num_key_value_heads": 4, "hidden_act": "gelu_pytorch_tanh"}),
        ("Mistral", {"sliding_window": 4}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("Qwen3", {"head_dim": 24}),
    ],
)
def test_decoding_a_padded_batch(counted, family, options, attention):
    plain, fused = pair(family, "weight-only", attn_implementation=attention, **options)
    mask = torch.ones_like(IDS)
    mask[0, :3] = 0
    caches = [transformers.DynamicCache(config=plain.config) for _ in range(2)]
    for start, end in ((0, 5), (5, 6), (6, 8), (8, 9)):
        given = {"ids": IDS[:, start:end], "attention_mask": mask[:, :end]}
        logits, counts = counted(fused, **given, cache=caches[0])
        assert_alike(logits[:, -1], counted(plain, **given, cache=caches[1])[0][:, -1])
        assert counts == FUSED


@pytest.mark.parametrize("key_heads", [2, 4])
def test_a_prompt_that_is_attended_to_in_bands(counted, monkeypatch, key_heads):
    plain, fused = pair(recipe="weight-only", num_key_value_heads=key_heads)
    ids, calls, in_bands = torch.randint(100, (2, 300)), [], sdpa.causal_in_bands
    monkeypatch.setattr(sdpa, "causal_in_bands", lambda *x: calls.append(x) or in_bands(*x))
    assert_alike(counted(fused, ids)[0], plain(ids).logits)
    assert len(calls) == 2


def test_a_float_model_in_bf16(counted):
    plain, fused = pair(recipe=None)
    logits, counts = counted(fused)
    assert_alike(logits, plain(IDS).logits)
    assert counts == FUSED


def test_a_fixed_scale_lets_tensorwise_fuse(counted):
    plain, _ = pair(recipe=None)
    genai_ops.quantize_model(plain, "tensorwise", calibration=[IDS])
    logits, counts = counted(genai_ops.accelerate(copy.deepcopy(plain)))
    assert_alike(logits, plain(IDS).logits)
    assert counts == FUSED


@pytest.mark.parametrize(
    ("family", "options", "reason", "halves"),
    [
        ("Qwen3Moe", {}, "in its MLP, mlp is a Qwen3MoeSparseMoeBlock", True),
        ("Llama", {"hidden_act": "mish"}, "in its MLP, act_fn is a MishActivation", True),
        ("SmolLM3", {"pad_token_id": 0}, "in its attention, self_attn is a SmolLM3Attention", True),
        ("Llama", {"recipe": "tensorwise"}, "needs one scale for all of its input", False),
        ("Llama", {"recipe": None, "dtype": torch.float32}, "neither quantized nor in bf16", False),
        ("Gemma", {"head_dim": 16}, "input_layernorm is a GemmaRMSNorm", False),
        ("Granite", {}, "the code of GraniteDecoderLayer is not recognised", False),
        ("Olmo2", {}, "the code of Olmo2DecoderLayer is not recognised", False),
    ],
)
def test_what_is_left_alone_is_reported(counted, caplog, family, options, reason, halves):
    with caplog.at_level(logging.INFO, "genai_ops"):
        plain, fused = pair(family, **options)
    assert f"fused 0 of 2 blocks{', and half of 2' * halves} (see" in caplog.text
    reasons = genai_ops.unfused_blocks(fused)
    assert list(reasons) == ["model.layers.0", "model.layers.1"]
    assert all(reason in each for each in reasons.values())
    logits, counts = counted(fused)
    (assert_alike if halves else assert_same)(logits, plain(IDS).logits)
    assert bool(counts) == halves


def test_a_model_that_was_not_accelerated_and_one_that_is_no_module():
    assert set(genai_ops.unfused_blocks(pair()[0]).values()) == {
        "nothing has called accelerate on it"
    }
    layers = torch.nn.Sequential(torch.nn.ReLU())
    assert genai_ops.accelerate(layers) is layers
    with pytest.raises(TypeError, match="accelerate: model must be a Module, not str"):
        genai_ops.accelerate("model")


def halved(function):
    return lambda *arguments, **options: function(*arguments, **options) / 2


@pytest.mark.parametrize("is_checked_anew", [False, True], ids=["after its check", "before"])
@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [
        (modeling_llama, "rotate_half", "self_attn is a LlamaAttention"),
        (modeling_llama.LlamaMLP, "forward", "mlp is a LlamaMLP"),
        (modeling_llama.LlamaDecoderLayer, "forward", "LlamaDecoderLayer is not recognised"),
    ],
)
def test_a_known_model_that_has_been_patched(monkeypatch, owner, name, reason, is_checked_anew):
    assert not genai_ops.unfused_blocks(pair()[1])
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    if is_checked_anew:
        fresh = functools.cache(known_blocks._trusted_models.__wrapped__)
        monkeypatch.setattr(known_blocks, "_trusted_models", fresh)
    plain, fused = pair()
    assert reason in genai_ops.unfused_blocks(fused)["model.layers.0"]
    assert_alike(fused(IDS).logits, plain(IDS).logits)


def test_a_block_with_its_own_forward_keeps_its_class():
    from accelerate.hooks import ModelHook, add_hook_to_module

    plain, _ = pair()
    block = add_hook_to_module(plain.model.layers[0], ModelHook())
    reasons = genai_ops.unfused_blocks(genai_ops.accelerate(plain))
    assert reasons == {"model.layers.0": "its forward has been replaced"}
    assert type(block) is modeling_llama.LlamaDecoderLayer


def narrower(block):
    for layer, dim in ((block.mlp.gate_proj, 0), (block.mlp.up_proj, 0), (block.mlp.down_proj, 1)):
        layer.weight.data = layer.weight.data.narrow(dim, 0, 16)


def transposed(block):
    block.self_attn.o_proj.weight.data = block.self_attn.o_proj.weight.data.T


def parametrized(block):
    parametrize.register_parametrization(block.input_layernorm, "weight", torch.nn.Tanh())


@pytest.mark.parametrize("change", [narrower, transposed, parametrized])
@torch.no_grad()
def test_a_parameter_in_another_form(change):
    plain, fused = pair(recipe=None)
    before = fused(IDS).logits
    for model in (plain, fused):
        change(model.model.layers[0])
    for model in (fused, copy.deepcopy(fused)):
        assert_alike(after := model(IDS).logits, plain(IDS).logits)
    assert (after - before).float().norm() > 0.1 * before.float().norm()


def test_codes_of_another_fp8_type():
    plain, fused = pair()
    for model in (plain, fused):
        layer = model.model.layers[0].self_attn.q_proj
        codes, scale = genai_ops.to_fnuz(layer.weight, layer.weight_scale)
        layer.load_state_dict({"weight": codes, "weight_scale": scale})
    assert "q_proj holds torch.float8_e4m3fnuz" in str(genai_ops.unfused_blocks(fused))
    assert_alike(fused(IDS).logits, plain(IDS).logits)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap():
    plain, fused = pair(recipe=None, attn_implementation="eager")
    x, angles = torch.randn(3, 1, 4, 64).to(BF16), tuple(torch.randn(2, 1, 4, 16).to(BF16))
    ours, theirs = (
        torch.vmap(functools.partial(each.model.layers[0], position_embeddings=angles))(x)
        for each in (fused, plain)
    )
    assert_same(ours, theirs)


def test_a_subclass_with_other_code_is_left_alone():
    class Doubled(modeling_llama.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    plain, _ = pair()
    plain.model.layers[1].mlp.__class__ = Doubled
    expected = plain(IDS).logits
    assert list(genai_ops.unfused_blocks(genai_ops.accelerate(plain))) == ["model.layers.1"]
    assert_alike(plain(IDS).logits, expected)


def doubling(_module, _arguments, result):
    return 2 * result


def another_layer(block):
    floats = torch.nn.Linear(64, 96, dtype=BF16)
    torch.nn.init.eye_(floats.weight), torch.nn.init.ones_(floats.bias)
    block.mlp.up_proj = QuantizedLinear.from_float(floats, "int8")


CHANGES = {
    "a hook on a layer": lambda block: block.mlp.up_proj.register_forward_hook(doubling),
    "a hook on o_proj": lambda block: block.self_attn.o_proj.register_forward_hook(doubling),
    "a hook on a norm": lambda block: block.input_layernorm.register_forward_hook(doubling),
    "a hook on the attention": lambda block: block.self_attn.register_forward_hook(
        lambda *call: (2 * call[2][0], None)
    ),
    "another forward": lambda block: setattr(block.mlp.act_fn, "forward", torch.tanh),
    "another layer": another_layer,
    "another attribute": lambda block: setattr(block.input_layernorm, "variance_epsilon", 1.0),
    "another buffer": lambda block: setattr(block.mlp.up_proj, "input_scale", torch.tensor([1e-3])),
    "other values": lambda block: block.mlp.down_proj.weight_scale.mul_(2),
    "other memory": lambda block: setattr(
        block.input_layernorm.weight, "data", torch.full((64,), -1.0, dtype=BF16)
    ),
    "another class": lambda block: setattr(block.mlp.act_fn, "__class__", torch.nn.Tanh),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_takes_effect_on_the_next_call(change):
    plain, fused = pair()
    before = fused(IDS).logits
    for model in (plain, fused):
        CHANGES[change](model.model.layers[0])
    assert_alike(after := fused(IDS).logits, plain(IDS).logits)
    assert (after - before).float().norm() > 0.1 * before.float().norm()


@torch.no_grad()
def test_memory_that_has_moved_or_gone():
    _, fused = pair()
    expected = fused(IDS).logits
    weight = fused.model.layers[0].mlp.up_proj.packed_weight
    weight.share_memory_()
    assert_same(fused(IDS).logits, expected)
    scale = fused.model.layers[0].mlp.up_proj.weight_scale
    scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale .* has no memory behind it"):
        fused(IDS)


def test_recorded_outputs_cost_only_the_calls_that_ask_for_them(counted):
    plain, fused = pair(attn_implementation="eager")
    asked = {"output_attentions": True, "output_hidden_states": True}
    with torch.no_grad():
        ours, theirs = fused(IDS, **asked), plain(IDS, **asked)
    for name in ("attentions", "hidden_states"):
        assert_alike(torch.stack(ours[name]), torch.stack(theirs[name]))
    assert counted(fused, output_hidden_states=True)[1] == FUSED


@torch.no_grad()
def test_another_attention_function_takes_effect(monkeypatch):
    _, fused = pair()
    fused(IDS)
    fused.set_attn_implementation("eager")
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert fused(IDS).logits.isfinite().all()


def test_state_dicts_copies_and_checkpoints(counted, tmp_path):
    plain, fused = pair(recipe="int4")
    expected, _ = counted(fused)
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert_same(list(fused.state_dict().values()), list(plain.state_dict().values()))
    fused.save_pretrained(tmp_path)
    _, other = pair(recipe="int4")
    counted(other)
    other.load_state_dict(fused.state_dict(), assign=True)
    loaded = genai_ops.load_model(tmp_path, accelerate=True)
    loaded.model.rotary_emb.to(BF16)  # As the others' were cast.
    for each in (other, loaded, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        logits, counts = counted(each)
        assert_same(logits, expected)
        assert counts == FUSED


def test_quantizing_afterwards(counted):
    plain, fused = pair(recipe=None)
    counted(fused)
    logits, counts = counted(genai_ops.quantize_model(fused, "int8"))
    assert_alike(logits, genai_ops.quantize_model(plain, "int8")(IDS).logits)
    assert (counts, list(genai_ops.skipped_layers(fused))) == (FUSED, ["lm_head"])


@torch.no_grad()
def test_it_keeps_no_weight_alive():
    _, fused = pair(recipe=None)
    fused(IDS)
    floats = weakref.ref(fused.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        genai_ops.quantize_model(fused)
        assert floats() is None
        fused(IDS)
        codes = weakref.ref(fused.model.layers[0].mlp.up_proj.packed_weight)
        del fused
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_and_is_served(counted, checkpointing):
    import peft

    models = []
    for model in pair(recipe="weight-only"):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, config).train())
        if checkpointing:
            model.activation_checkpointing_enable()
        models[-1](IDS, labels=IDS).loss.backward()
    theirs, ours = ([p.grad for p in each.parameters() if p.requires_grad] for each in models)
    assert_same(ours, theirs)
    if checkpointing:
        models[1].disable_input_require_grads()
    logits, counts = counted(models[1].eval())
    assert_alike(logits, counted(models[0].eval())[0])
    assert counts == {"_block_output": 2}
    assert counted(models[1].unload())[1] == FUSED


@pytest.mark.parametrize("context", ["autocast", "simulator", "global hook"])
def test_where_it_does_not_fuse(counted, simulated_as, context):
    plain, fused = pair(dtype=torch.float32)
    if context == "simulator":
        simulated_as("gfx950")
        plain, fused = plain.cpu(), fused.cpu()
    register = torch.nn.modules.module.register_module_forward_hook
    hook = register(lambda *_: None) if context == "global hook" else torch.no_grad()
    with torch.autocast("cpu", enabled=context == "autocast"), hook:
        logits, counts = counted(fused, IDS[:1, :2])
        assert_same(logits, counted(plain, IDS[:1, :2])[0])
    assert not counts


@pytest.mark.parametrize(("family", "recipe"), [("Llama", "rowwise"), ("Qwen3", "int4")])
@torch.no_grad()
def test_it_compiles_whole_with_a_static_cache(family, recipe):
    _, fused = pair(family, recipe, tie_word_embeddings=True)
    genai_ops.quantize_head(fused)
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    caches = [transformers.StaticCache(config=fused.config, max_cache_len=16) for _ in range(2)]
    compiled = torch.compile(fused, fullgraph=True, backend=recording)
    for cache in caches:
        fused(IDS[:, :5], cache=cache)
    for token in IDS[:, 5:].split(1, 1):
        assert_same(compiled(token, cache=caches[0]).logits, fused(token, cache=caches[1]).logits)
    (code,) = graphs
    assert {name: code.count(f"genai_ops.{name[1:]}.") for name in FUSED} == FUSED


@pytest.mark.slow
@pytest.mark.exhaustive
@torch.no_grad()
def test_it_runs_under_aotinductor(tmp_path):
    _, fused = pair(use_cache=False)
    program, path = torch.export.export(fused, (IDS,)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    logits = torch._inductor.aoti_load_package(path)(IDS).logits
    torch.testing.assert_close(logits, fused(IDS).logits, atol=0.02, rtol=0.02)


@torch.no_grad()
def test_it_exports(tmp_path):
    _, fused = pair(use_cache=False)
    torch.export.save(torch.export.export(fused, (IDS,)), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert "genai_ops.block_output" in program.graph_module.code
    assert_same(program.module()(IDS).logits, fused(IDS).logits)
