"""Every example in the docs runs, and every command that they name exists."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import tomlkit

import genai_ops
from genai_ops.cli import main
from genai_ops.nn.convert import is_quantized
from support import ROOT, on_two_ranks, run_python

FENCE = re.compile(r'^ *```(\w*)(?: title="(.*?)")?\n(.*?)^ *```$', re.S | re.M)
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


class Block(NamedTuple):
    page: str
    title: str
    """The name of the file that the page's commands expect it in."""
    code: str


BLOCKS = defaultdict(dict)
for page in sorted(PAGES):
    for number, (language, title, code) in enumerate(FENCE.findall(PAGES[page])):
        BLOCKS[language][f"{page}-{number}"] = Block(page, title, textwrap.dedent(code))
CHAT = next(iter(BLOCKS["python"]))


def test_no_block_is_of_a_kind_that_goes_unchecked():
    assert BLOCKS.keys() <= {"python", "sh", "c", "cmake", "toml", "json", "text", "mermaid"}
    assert all(block.title for kind in ("c", "cmake") for block in BLOCKS[kind].values())
    for kind, parse in (("toml", tomlkit.loads), ("json", json.loads)):
        assert all(parse(block.code) for block in BLOCKS[kind].values())


@pytest.mark.slow
def test_the_chat(capsys):
    page, _, code = BLOCKS["python"][CHAT]
    assert (page, len(code.splitlines()) < 10) == ("README.md", True)
    exec(code.replace("max_new_tokens", "do_sample=False, max_new_tokens"), scope := {})
    assert is_quantized(scope["chat"].model)
    assert "blue" in capsys.readouterr().out


def as_slow_as(name, code):
    marks = [pytest.mark.slow] * ("aoti_compile" in code or "genai-ops " in code)
    is_long = re.search("SmolLM2|genai-ops (demo|bench|tune)|^make ", code, re.M)
    return pytest.param(
        name, marks=[pytest.mark.slow, pytest.mark.exhaustive] if is_long else marks
    )


@pytest.mark.parametrize(
    "name", [as_slow_as(name, each.code) for name, each in BLOCKS["python"].items() if name != CHAT]
)
def test_python(name, tmp_path, monkeypatch):
    code = BLOCKS["python"][name].code
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    if "torchrun" in code:
        (tmp_path / "example.py").write_text(code)
        on_two_ranks("example.py")
    elif "compat.install" in code or "@op(" in code:  # It changes its process for good.
        run_python(code)
    else:
        exec(code, {})


SCRIPTS = defaultdict(str)
for block in BLOCKS["sh"].values():
    SCRIPTS[block.page] += block.code


@pytest.mark.parametrize("page", [as_slow_as(*each) for each in SCRIPTS.items()])
def test_shell(page, tmp_path):
    """A page's commands run in order, in one folder. Those of `make` run in a fresh clone."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if re.search("^make ", SCRIPTS[page], re.M):
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
        inherited = ("MAKE", "PYTEST_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(inherited)}
    else:
        (tmp_path / "sample.txt").write_text(PAGES["glossary.md"][:4000], "utf-8")
    for block in (each for kind in BLOCKS.values() for each in kind.values()):
        if block.page == page and block.title:
            (tmp_path / block.title).write_text(block.code)
    command = ["bash", "-exc", SCRIPTS[page]]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.mark.parametrize("op", genai_ops.reference.__all__)
def test_every_op_has_an_example(op):
    assert any(f"genai_ops.{op}(" in block.code for block in BLOCKS["python"].values())


def inline_commands(program):
    for page, text in PAGES.items():
        for code in re.findall(r"`([^`]+)`", FENCE.sub("", text)):
            if found := re.fullmatch(rf"(?:\.venv/bin/)?{program}\s(.*)", code, re.S):
                yield page, shlex.split(found[1])


def flags_of(parser):
    """With those of its subcommands."""
    nested = (each.choices for each in parser._actions if each.nargs == argparse.PARSER)
    return set(parser._option_string_actions).union(
        *(flags_of(each) for choices in nested for each in choices.values())
    )


def test_the_commands_in_the_text_exist():
    stop = {"autospec": True, "side_effect": SystemExit}
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", **stop) as parse,
        suppress(SystemExit),
    ):
        main([])
    commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    for page, (command, *words) in inline_commands("genai-ops"):
        flags = {word for word in words if word.startswith("--")}
        assert flags <= flags_of(commands[command]), (page, command)
    makefile = (ROOT / "Makefile").read_text()
    for page, words in inline_commands("make"):
        for name, equals, _ in (word.partition("=") for word in words):
            assert re.search(rf"\b{name}\b" if equals else f"(?m)^{name}:", makefile), (page, name)
