"""`evaluate`, `demo` and `quantize --calibration`, on a tiny model and the user's text."""

import pytest
import torch
from torch.nn import functional as F

from genai_ops import load_model
from genai_ops.bench import text
from genai_ops.cli import bench, main
from models import save_tokenizer, tiny
from support import table_rows

IDS = torch.arange(300).mul(7).remainder(97).add(3)[None]
WORDS = " ".join(f"w{each}" for each in IDS[0].tolist())


@pytest.fixture
def floats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny(initializer_range=0.1)
    # One input feature is so large, and so ignored, that INT8 loses the others.
    model.model.layers[1].mlp.up_proj.weight.data[0] *= 300
    model.model.layers[1].mlp.down_proj.weight.data[:, 0] = 0
    model.save_pretrained("float")
    save_tokenizer("float")
    (tmp_path / "text.txt").write_text(WORDS)
    return model


def rows(capsys, command):
    capsys.readouterr()
    assert main(command.split()) == 0
    return {row[0]: row[1] for row in table_rows(capsys.readouterr().out)}


@torch.no_grad()
def test_the_figures_and_the_worst_layer(floats, capsys):
    assert main(["quantize", "float", "out", "--recipe=int8"]) == 0
    found = rows(capsys, "evaluate out --against float --text text.txt")
    ours, theirs = (each(IDS, labels=IDS) for each in (load_model("out"), floats))
    p, q = (each.logits[0, :-1].log_softmax(-1) for each in (theirs, ours))
    assert list(found.items())[:6] == [
        ("tokens scored", "299"),
        ("perplexity", f"{ours.loss.exp():.3f}"),
        ("perplexity of the float model", f"{theirs.loss.exp():.3f}"),
        ("change", f"{(ours.loss - theirs.loss).exp() - 1:+.2%}"),
        (
            "KL divergence, nats for each token",
            f"{F.kl_div(q, p, reduction='batchmean', log_target=True):.5f}",
        ),
        ("top-1 agreement", f"{(p.argmax(1) == q.argmax(1)).float().mean():.2%}"),
    ]
    assert list(found)[6] == "model.layers.1.mlp.down_proj"
    assert rows(capsys, "evaluate float --recipe int8 --text text.txt") == found
    assert rows(capsys, "evaluate out --text text.txt") == dict(list(found.items())[:2])
    assert main(["evaluate", "float", "--against", "out"]) == 2
    same = rows(capsys, "evaluate float --against float --text text.txt")
    assert list(same.values())[-2:] == ["0.00000", "100.00%"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(tmp_path, encoding):
    (tmp_path / "text").write_text("Café\nau lait\n", encoding, newline="\r\n")
    assert text.read_text(tmp_path / "text") == "Café\nau lait"


@pytest.mark.parametrize(
    ("command", "data", "message"),
    [
        ("evaluate float --text bad", b" \n", "bad: it holds no text"),
        ("evaluate float --text bad", b"w4", "fewer than 2 tokens"),
        ("evaluate float --text bad", b"caf\xe9 w4", "save it as UTF-8"),
        ("evaluate float --text missing", b"", "missing: No such file"),
        ("evaluate float --text /dev/zero", b"", "over the limit of 64 MiB"),
        ("evaluate float --tokens 0", b"", "--tokens is 0"),
        ("evaluate float --device tpu", b"", "--device is 'tpu'"),
        ("evaluate float --against other", b"", "other has another vocabulary"),
        ("evaluate bare", b"", "bare has no tokenizer"),
        ("quantize float out --calibration bad", b"", "bad: it holds no text"),
        ("quantize float out --calibration bad --recipe weight-only", b"w4", "does not quantize"),
    ],
)
def test_bad_input(floats, tmp_path, capsys, command, data, message):
    (tmp_path / "bad").write_bytes(data)
    for folder in ("other", "bare"):
        floats.save_pretrained(folder)
    save_tokenizer("other", 50)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_calibration(floats):
    assert main(["quantize", "float", "out", "--calibration", "text.txt"]) == 0
    expected = load_model("float", recipe="rowwise", calibration=[IDS]).state_dict()
    scales = {
        name: each for name, each in load_model("out").state_dict().items() if "input_scale" in name
    }
    assert len(scales) == 14
    assert all(torch.equal(each, expected[name]) for name, each in scales.items())


def test_the_demo_takes_a_recipe_or_a_checkpoint(floats, capsys, monkeypatch):
    monkeypatch.setattr(bench, "measure_and_show", lambda *_: 0)
    assert main(["demo", "--model", "float", "--recipe", "int8"]) == 0
    assert "INT8 / BF16" in capsys.readouterr().out
    assert main(["quantize", "float", "out"]) == 0
    assert "tokens per second" in rows(capsys, "demo --model out")
    assert main(["demo", "--model", "out", "--recipe", "int8"]) == 2
    assert "quantized already" in capsys.readouterr().err
