"""Whatever transformers can download works here, and a failure gives its real cause."""

import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants

from checkpoints.formats import edit_json
from checkpoints.hub import NAME, serving
from genai_ops import load_model, quantize_model
from genai_ops.checkpoints.files import INDEX, folder_of
from genai_ops.checkpoints.hub import UnreachableError
from genai_ops.cli import main
from models import logits, save_tokenizer, tiny
from support import table_rows


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        yield server


def publish(hub, **options):
    floats = tiny()
    floats.save_pretrained(hub.folder, **options)
    return logits(quantize_model(floats))


@pytest.mark.parametrize("layout", ["whole", "shards", "shards of other names", "a stale index"])
def test_a_hub_that_lists_nothing(hub, layout):
    expected = publish(hub, **{} if layout == "whole" else {"max_shard_size": "100KB"})
    if layout == "a stale index":
        expected = publish(hub)
    if layout == "shards of other names":
        for path in hub.folder.glob("model-*"):
            path.rename(hub.folder / f"weights{path.name}")
        edit_json(
            hub.folder / INDEX,
            lambda index: index.update(
                weight_map={name: f"weights{file}" for name, file in index["weight_map"].items()}
            ),
        )
    assert torch.equal(logits(load_model(NAME, recipe="rowwise")), expected)


@pytest.mark.parametrize("lists", [True, False])
def test_quantize_brings_the_other_files(hub, tmp_path, capsys, lists):
    expected, hub.lists = publish(hub), lists
    for name in ("tekken.json", "1_Pooling/config.json", "odd/name.txt", "onnx/model.onnx"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(name)
    assert main(["quantize", NAME, str(out := tmp_path / "out")]) == 0
    assert torch.equal(logits(load_model(out)), expected)
    for name in ("tekken.json", "1_Pooling/config.json", *["odd/name.txt"] * lists):
        assert (out / name).read_text() == name
    assert "onnx/model.onnx" not in hub.downloaded
    printed = capsys.readouterr()
    assert ("onnx/model.onnx" in printed.out, "does not list" in printed.err) == (lists, not lists)


@pytest.mark.parametrize(
    ("file", "status", "message"),
    [
        ("config.json", 404, "neither a folder nor a model on the hub: .*404"),
        ("config.json", 403, "config.json cannot be downloaded: .*403"),
        ("model.safetensors", 404, "it has neither model.safetensors nor"),
        ("model.safetensors", 403, "model.safetensors cannot be downloaded: .*403"),
        ("generation_config.json", 418, "generation_config.json cannot be downloaded: .*418"),
    ],
)
def test_a_refusal_is_not_blamed_on_the_network(hub, file, status, message):
    publish(hub)
    hub.statuses[file] = status
    with pytest.raises(ValueError, match=message) as caught:
        load_model(NAME, recipe="rowwise")
    assert "network" not in str(caught.value)


def test_options_reach_the_hub(hub, tmp_path):
    floats = tiny()
    floats.save_pretrained(hub.folder / "small", variant="v2")
    options = {"revision": "next", "token": "mine", "cache_dir": tmp_path / "elsewhere"}
    model = load_model(NAME, recipe="rowwise", subfolder="small", variant="v2", **options)
    assert torch.equal(logits(model), logits(quantize_model(floats)))
    assert hub.asked == {("next", "Bearer mine")}
    assert (model.name_or_path, (tmp_path / "cache").exists()) == (NAME, False)


def test_without_the_hub_the_cache_serves(hub):
    expected = publish(hub)
    load_model(NAME, recipe="rowwise")
    hub.shutdown()
    hub.server_close()
    assert torch.equal(logits(load_model(NAME, recipe="rowwise")), expected)
    with pytest.raises(UnreachableError, match=r"no network: .*refused"):
        load_model("someone/else")


def test_the_demo_on_a_hub_that_lists_nothing(hub, tmp_path):
    publish(hub)
    save_tokenizer(hub.folder)
    code = "from genai_ops.cli import bench, main; bench.measure_and_show = lambda *_: 0\n"
    code += f"raise SystemExit(main(['demo', '--model', '{NAME}']))"
    places = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | places, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ("\nBF16: w" in done.stdout, "\nFP8: w" in done.stdout) == (True, True)
    assert [row[0] for row in table_rows(done.stdout)][::2] == ["tokens per second", "perplexity"]
    assert main(["demo", "--model", "someone/else"]) == 2


def test_a_folder_has_the_model_and_its_companions(hub):
    publish(hub)
    for name in ("merges.txt", "README.md"):
        (hub.folder / name).write_text(name)
    assert {path.name for path in folder_of(NAME).iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "merges.txt",
    }
