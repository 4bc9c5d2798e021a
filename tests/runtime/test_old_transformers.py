"""Kernels run beside any transformers, and the model functions say which one they need."""

from importlib.metadata import PackageNotFoundError

import pytest
import torch

import genai_ops
from genai_ops.cli import main
from genai_ops.runtime import extras
from support import ROOT, run_python
from tools.rows import read_toml


def test_only_the_extra_asks_for_a_version():
    project = read_toml(ROOT / "pyproject.toml")["project"]
    assert "transformers" in project["dependencies"]
    wanted = f"transformers>={extras.OLDEST_TRANSFORMERS}"
    assert project["optional-dependencies"]["models"] == [wanted]


def test_kernels_and_plain_modules_never_import_it():
    run_python(
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['transformers', 'accelerate', 'compressed_tensors']))\n"
        "import torch, genai_ops.cli\n"
        "model = genai_ops.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 2)), 'int4')\n"
        "assert model(torch.ones(32)).shape == (2,) and genai_ops.cli.main(['info']) == 0\n"
    )


@pytest.mark.parametrize("found", ["4.57.1", None])
def test_each_model_function_names_the_version(found, monkeypatch, capsys):
    def version(_):
        if found is None:
            raise PackageNotFoundError
        return found

    monkeypatch.setattr(extras, "version", version)
    theirs = type("Model", (torch.nn.Module,), {"__module__": "transformers.modeling_utils"})
    model, text = (
        torch.nn.Sequential(theirs()),
        f"5.27 or later, but {found or 'none'} is installed",
    )
    calls = {"load_model": ["name"], "save_model": [model, "folder"], "GenAIOpsConfig": []}
    calls |= {name: [model] for name in ("quantize_model", "quantize_head", "accelerate")}
    for name, arguments in calls.items():
        function = getattr(genai_ops, name)
        with pytest.raises(ImportError, match=f"^{name}: this needs transformers {text}"):
            function(*arguments)
    with pytest.raises(ImportError, match=text):
        genai_ops.compat.install_in_transformers()
    for command in (["demo"], ["evaluate", "name"], ["quantize", "name", "out"]):
        assert main(command) == 2
        assert text in " ".join(capsys.readouterr().err.split())


def test_a_development_version_counts_as_its_release(monkeypatch):
    monkeypatch.setattr(extras, "version", lambda _: "5.27.0.dev0")
    assert isinstance(genai_ops.GenAIOpsConfig, type)
