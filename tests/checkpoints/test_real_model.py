"""Real models pass between us and compressed-tensors, sentence-transformers and PEFT."""

import copy

import pytest
import torch
import transformers

from genai_ops import load_model, quantize_model
from genai_ops.bench import language_model
from genai_ops.cli import main
from genai_ops.nn import Fp8Linear
from models import cosine, names_of

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_with_compressed_tensors(model, folder):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    apply_quantization_config(
        model, QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            limits = layer.weight.detach().aminmax(dim=1, keepdim=True)
            layer.weight_scale.data = calculate_qparams(*limits, layer.quantization_scheme.weights)[
                0
            ].to(model.dtype)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    ("writer", "windows"),
    [
        ("compressed-tensors", 2),
        pytest.param("compressed-tensors", 8, marks=pytest.mark.exhaustive),
        pytest.param("genai-ops", 8, marks=pytest.mark.exhaustive),
    ],
)
def test_perplexity_agrees(tmp_path, capsys, writer, windows):
    tokenizer, floats = language_model.load(MODEL)
    if writer == "genai-ops":
        assert main(["quantize", MODEL, str(tmp_path)]) == 0
        assert (
            transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()
            == tokenizer.get_vocab()
        )
    else:
        write_with_compressed_tensors(floats, tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 0.65 * 2 * 135e6
    # In fp32, since torch's BF16 is slow on most CPUs.
    models = (
        load_model(tmp_path, dtype=torch.float32),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32),
    )
    ours, theirs = (
        language_model.perplexity(language_model.window_losses(each, tokenizer, windows))
        for each in models
    )
    with capsys.disabled():
        print(f"\nwritten by {writer}: perplexity {ours:.3f} here, {theirs:.3f} in transformers")
    # The two differ at random, and the noise falls with the square root of the text's length.
    assert ours == pytest.approx(theirs, rel=0.01 * (8 / windows) ** 0.5)


def test_an_embedder(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["The sky is blue.", "Two cats sleep."]
    expected = (floats := SentenceTransformer(name)).encode(texts, convert_to_tensor=True)
    assert main(["quantize", name, str(tmp_path / "command")]) == 0
    quantize_model(floats).save(str(tmp_path / "saved"))
    for folder in ("command", "saved"):
        model = SentenceTransformer(str(tmp_path / folder))
        vectors = model.encode(texts, convert_to_tensor=True).float()
        assert torch.allclose(vectors.norm(dim=1), torch.ones(2), atol=0.01)
        assert torch.cosine_similarity(vectors, expected).min() > 0.99


def test_lora(capsys):
    import peft

    tokenizer, floats = language_model.load(MODEL)
    ids = language_model.sample_tokens(tokenizer, 64)
    model = quantize_model(copy.deepcopy(floats.float()), "weight-only")
    for name in names_of(model, Fp8Linear):
        floats.get_submodule(name).weight.data = model.get_submodule(name).dequantize()
    model, floats = (
        peft.get_peft_model(each, peft.LoraConfig(target_modules="all-linear"))
        for each in (model, floats)
    )
    ours, theirs = (
        [each for each in one.parameters() if each.requires_grad] for one in (model, floats)
    )
    optimizer, losses = torch.optim.AdamW(ours, 1e-3), []
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        losses.append(loss.item())
    # By now neither half of an adapter is zero.
    peft.set_peft_model_state_dict(floats, peft.get_peft_model_state_dict(model))
    floats(ids, labels=ids).loss.backward()
    found = cosine(*(torch.cat([each.grad.flatten() for each in one]) for one in (ours, theirs)))
    with capsys.disabled():
        print(f"\nLoRA: losses {losses}, and a cosine of {found:.6f} to the dequantized model's")
    assert len(ours) == 2 * 7 * 30
    assert losses[2] < losses[1] < losses[0]
    assert found >= 0.999
