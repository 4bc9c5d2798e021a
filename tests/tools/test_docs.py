"""The examples in the docs run, and cover every op."""

import re

import pytest

import genai_ops
from genai_ops.nn.convert import is_quantized
from support import ROOT, on_two_ranks, run_python

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


CHAT = "README.md-0"


@pytest.mark.slow
def test_the_chat(capsys):
    assert len(EXAMPLES[CHAT].splitlines()) < 10
    exec(EXAMPLES[CHAT].replace("max_new_tokens", "do_sample=False, max_new_tokens"), scope := {})
    assert is_quantized(scope["chat"].model)
    assert "blue" in capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != CHAT])
def test_example(name, tmp_path, monkeypatch):
    code = EXAMPLES[name]
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    if "torchrun" in code:
        (tmp_path / "example.py").write_text(code)
        on_two_ranks("example.py")
    elif "compat.install" in code:  # It changes its process for good.
        run_python(code)
    else:
        exec(code, {})


@pytest.mark.parametrize("op", genai_ops.reference.__all__)
def test_every_op_has_an_example(op):
    assert any(f"genai_ops.{op}(" in code for code in EXAMPLES.values())
