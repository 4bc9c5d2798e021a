"""What we write loads here and in transformers, and is written whole or not at all."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from genai_ops import load_model, quantize_model, save_model
from genai_ops.checkpoints import save
from genai_ops.cli import main
from genai_ops.nn import ALL_RECIPES, Fp8Experts
from models import MOE_FAMILIES, distance, files_in, logits, tiny


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(("Llama", recipe) for recipe in ALL_RECIPES),
        *((family, "rowwise") for family in MOE_FAMILIES),
        ("Qwen3Moe", "groupwise"),
        ("Mixtral", "weight-only"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_round_trip(tmp_path, family, recipe):
    floats = tiny(family, hidden_size=128, intermediate_size=256)
    floats.save_pretrained(tmp_path / "float")
    model = quantize_model(floats, recipe)
    assert any(type(each) is Fp8Experts for each in model.modules()) == (family != "Llama")
    save_model(model, tmp_path / "ours", max_shard_bytes=200_000)
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 1
    assert torch.equal(logits(load_model(tmp_path / "ours")), logits(model))
    assert torch.equal(logits(load_model(tmp_path / "float", recipe=recipe)), logits(model))
    if (family, recipe) == ("Qwen3Moe", "groupwise"):
        return  # Transformers has no way to read block scales for fused experts.
    # It reads their other scales only if it widens as it loads.
    widening = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    options = {"dtype": torch.bfloat16} if "fp" in recipe else {}  # It widens those only to bf16.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "ours", **options if family == "Llama" else widening
    )
    assert distance(logits(theirs), logits(model)) < (0.03 if family == "Llama" else 0.1)


def test_a_tied_head_that_is_quantized_stays_apart(tmp_path):
    floats = tiny(tie_word_embeddings=True)
    floats.save_pretrained(tmp_path / "float")
    save_model(model := quantize_model(floats, skip=()), tmp_path / "ours")
    for loaded in (
        load_model(tmp_path / "ours"),
        load_model(tmp_path / "float", recipe="rowwise", skip=()),
    ):
        loaded.tie_weights()
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("there", ["nothing", "other files", "a model"])
def test_a_folder_is_written_whole_or_not_at_all(tmp_path, monkeypatch, there):
    folder, model = tmp_path / "deep/out", quantize_model(tiny())
    if there == "a model":
        save_model(quantize_model(tiny()), folder, max_shard_bytes=50_000)
    others = (
        {}
        if there == "nothing"
        else {
            "tokenizer.json": b"{}",
            "notes/mine.txt": b"Mine.",
            "model_ema.safetensors": b"Mine too.",
        }
    )
    for name, data in others.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    before = files_in(tmp_path)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(save._Contents, "config", interrupt)
        save_model(model, folder)
    assert files_in(tmp_path) == before

    save_model(model, folder)
    assert set(map(str, files_in(folder))) == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        *others,
    }
    assert os.listdir(folder.parent) == ["out"]
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
    assert torch.equal(logits(load_model(folder)), logits(model))


def test_two_writers_leave_one_whole_model(tmp_path):
    models = {size: quantize_model(tiny()) for size in (50_000, 1 << 30)}
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(lambda size: save_model(models[size], tmp_path, max_shard_bytes=size), models)
        )
    is_whole = (tmp_path / "model.safetensors").exists()
    assert torch.equal(
        logits(load_model(tmp_path)), logits(models[1 << 30 if is_whole else 50_000])
    )
    assert is_whole != bool(list(tmp_path.glob("model-*")))
    assert not list(tmp_path.glob(".*"))


def test_replacing_a_model_keeps_its_mode_and_what_others_write_meanwhile(tmp_path, monkeypatch):
    model, real = quantize_model(tiny()), os.replace
    save_model(model, tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    monkeypatch.chdir(tmp_path)
    written = []

    def replace(*paths):
        written.append(f"{len(written)}.log")
        (tmp_path / written[-1]).write_text("mine")
        real(*paths)

    monkeypatch.setattr(os, "replace", replace)
    save_model(model, ".", max_shard_bytes=50_000)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.safetensors")} == {0o600}
    assert {name for name in os.listdir() if name.endswith(".log")} == set(written) != set()


def test_a_killed_command_can_be_run_again(tmp_path):
    tiny().save_pretrained(tmp_path / "float")
    (out := tmp_path / "out").mkdir()
    command = ["quantize", str(tmp_path / "float"), str(out)]
    code = f"""
import os
from genai_ops.checkpoints import quantize
from genai_ops.cli import main
quantize.quantize_weight = lambda *_: os.kill(os.getpid(), 9)
main({command})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert main(command) == 0
    assert sorted(os.listdir(out)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert sorted(os.listdir(tmp_path)) == ["float", "out"]


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(TypeError, match="model is a Sequential, but must be a transformers model"):
        save_model(quantize_model(torch.nn.Sequential(torch.nn.Linear(4, 4))), tmp_path)
    with pytest.raises(ValueError, match="call quantize_model first"):
        save_model(tiny(), tmp_path)
    (tmp_path / "config.json").write_text('{"learning_rate": 1}')
    with pytest.raises(FileExistsError, match="is not a model's"):
        save_model(quantize_model(tiny()), tmp_path)


def test_the_command(tmp_path, capsys):
    floats, source, out = tiny(), tmp_path / "float", tmp_path / "out"
    floats.save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    assert (
        main(["quantize", str(source), str(out), "--recipe=groupwise", "--skip=lm_head, layers.0"])
        == 0
    )
    assert (out / "tokenizer.json").read_text() == "{}"
    assert torch.equal(
        logits(load_model(out)),
        logits(quantize_model(floats, "groupwise", ["lm_head", "layers.0"])),
    )
    for arguments, message in (
        ((source, out), "is not empty"),
        ((out, tmp_path / "new"), "quantized already"),
        ((tmp_path / "no", tmp_path / "new"), "is not a folder"),
    ):
        assert main(["quantize", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_files_are_saved_with_the_model(tmp_path):
    model = quantize_model(tiny())
    (tmp_path / "vocab.txt").write_text("a\n")
    save.save_with_files(model, tmp_path / "out", [tmp_path / "vocab.txt"])
    assert (tmp_path / "out/vocab.txt").read_text() == "a\n"
    assert torch.equal(logits(load_model(tmp_path / "out")), logits(model))


def test_transformers_reads_groupwise_layers_with_a_partial_block(tmp_path):
    save_model(
        model := quantize_model(tiny(hidden_size=192, intermediate_size=256), "groupwise"), tmp_path
    )
    assert torch.equal(logits(load_model(tmp_path)), logits(model))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits(theirs), logits(model)) < 0.1
