"""`quantize_head`: an INT8 head, whose codes a tied embedding shares."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import genai_ops
from genai_ops.nn import QuantizedHead, TiedEmbedding
from models import tiny
from support import BF16, FLOATS, assert_same, name_of

IDS = torch.arange(100).view(4, 25)


def headed(family="Llama", dtype=BF16, tied=True, recipe="rowwise", **options):
    model = tiny(family, tie_word_embeddings=tied, **options).to(dtype)
    return genai_ops.quantize_head(genai_ops.quantize_model(model, recipe) if recipe else model)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.kernels("gemm")
@pytest.mark.in_turn
def test_an_outlier_costs_the_other_features_nothing(backend, rows):
    model = tiny("Phi")
    torch.nn.init.normal_(model.lm_head.bias)
    head = genai_ops.quantize_head(model).lm_head
    x = torch.randn(rows, 64)
    x[:, 7] = 300
    weight = head.dequantize(torch.float64)
    # Each of the two terms is off by at most half a step, of 127 steps.
    bound = 300 / 254**2 * weight.abs().sum(1) + 1e-5
    assert ((head(x) - (x.double() @ weight.T + head.bias)).abs() <= bound).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.kernels("gemm")
@pytest.mark.in_turn
def test_the_embedding_gives_the_heads_rows(backend, dtype):
    model = headed(dtype=dtype, recipe=None, hidden_size=72)
    embedding, ids = model.get_input_embeddings(), torch.arange(100).view(4, 25)
    assert (type(embedding), type(model.lm_head)) == (TiedEmbedding, QuantizedHead)
    assert_same(embedding(ids), model.lm_head.dequantize(dtype)[ids])
    assert not embedding.state_dict()


@pytest.mark.parametrize("token", [-1, 100])
def test_an_unknown_token_is_refused(token):
    with pytest.raises(IndexError):
        headed()(torch.tensor([[token]]))


def test_it_counts_and_holds_a_tied_weight_once():
    floats = tiny(tie_word_embeddings=True)
    model = genai_ops.quantize_head(genai_ops.quantize_head(copy.deepcopy(floats)))
    model.tie_weights()
    assert model.num_parameters() == floats.num_parameters()
    assert [each.shape for each in model.parameters() if 100 in each.shape] == []
    error = model(IDS).logits - (expected := floats(IDS).logits)
    assert error.norm() < 0.02 * expected.norm()


def test_copies_casts_and_state_dicts():
    model, other = headed(), headed()
    other.load_state_dict(model.state_dict())
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.get_input_embeddings().head is each.lm_head
        assert_same(each(IDS).logits, model(IDS).logits)
    assert model.float()(IDS).logits.dtype == torch.float32


def test_the_gradient_reaches_its_input():
    head, x = headed().lm_head, torch.randn(3, 64, requires_grad=True)
    head(x).sum().backward()
    torch.testing.assert_close(x.grad, head.dequantize().sum(0).expand(3, -1))


@pytest.mark.parametrize(
    ("family", "tied", "recipe"),
    [
        ("Llama", True, "int4"),
        ("Llama", False, "rowwise"),
        ("Llama", True, None),
        ("Phi", False, "rowwise"),
        ("Gemma", True, "rowwise"),  # Its embedding does more than look up, and stays float.
    ],
)
def test_a_checkpoint_brings_it_back(tmp_path, family, tied, recipe):
    model = headed(family, tied=tied, recipe=recipe)
    model.save_pretrained(tmp_path)
    loaded = genai_ops.load_model(tmp_path)
    assert type(loaded.get_input_embeddings()) is type(model.get_input_embeddings())
    ours, theirs = loaded.state_dict(), model.state_dict()
    assert list(ours) == list(theirs)
    assert_same(list(ours.values()), list(theirs.values()))
    is_shared = tied and family == "Llama"
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == is_shared
    by_others = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(by_others.lm_head.weight.detach(), model.lm_head.dequantize(BF16))


def test_the_base_model_saves_its_embedding(tmp_path):
    model = headed(recipe=None)
    model.model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same(loaded.embed_tokens.weight.detach(), model.lm_head.dequantize(BF16))


def test_a_checkpoint_with_only_its_head_quantized_takes_a_recipe(tmp_path):
    (model := headed(recipe=None)).save_pretrained(tmp_path)
    ours = genai_ops.load_model(tmp_path, recipe="int8").state_dict()
    assert_same(
        list(ours.values()), list(genai_ops.quantize_model(model, "int8").state_dict().values())
    )


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("trained", ["embed_tokens", "prompt_encoder"])
def test_peft_finds_the_embedding(trained):
    import peft

    configs = {
        "embed_tokens": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[trained]),
        "prompt_encoder": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    model = peft.get_peft_model(headed(), configs[trained])
    model(IDS, labels=IDS).loss.backward()
    (gradient,) = [each.grad for name, each in model.named_parameters() if trained in name]
    assert gradient.any()
    assert any(isinstance(each, TiedEmbedding) for each in model.modules())


def test_load_model_offers_it(tmp_path):
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path)
    model = genai_ops.load_model(tmp_path, recipe="int8", quantize_head=True)
    assert model.get_input_embeddings().head is model.lm_head


def test_what_has_no_such_head_is_refused():
    with pytest.raises(TypeError, match="model is a ReLU, but must be a transformers model"):
        genai_ops.quantize_head(torch.nn.ReLU())
    with pytest.raises(ValueError, match="model is a LlamaModel, which has no output head"):
        genai_ops.quantize_head(tiny().model)
    with pytest.warns(match="output head"):
        model = genai_ops.quantize_model(tiny(), skip=())
    with pytest.raises(TypeError, match="lm_head is a Fp8Linear, but must be a plain float layer"):
        genai_ops.quantize_head(model)
    (model := tiny()).lm_head.register_forward_hook(print)
    with pytest.raises(ValueError, match="lm_head has hooks"):
        genai_ops.quantize_head(model)
