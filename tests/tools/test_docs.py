"""The examples in the docs run, and cover every op."""

import re

import pytest

import genai_ops
from support import ROOT

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    assert "assert " in EXAMPLES[name]
    exec(EXAMPLES[name], {})


@pytest.mark.parametrize("op", genai_ops.reference.__all__)
def test_every_op_has_an_example(op):
    assert any(f"genai_ops.{op}(" in code for code in EXAMPLES.values())
