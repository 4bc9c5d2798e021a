"""The genai-ops command. Nothing here asserts a speed."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from genai_ops.bench import language_model
from genai_ops.bench.case import NotMeasured
from genai_ops.cli import info, main
from genai_ops.runtime.backends import LIBRARIES, Library
from support import run_python, table_rows


def test_info(capsys):
    assert main(["info"]) == 0
    out, backend = capsys.readouterr().out, LIBRARIES["cpu"].loaded
    assert f"back end cpu    {backend.target_name}" in out
    assert backend.variant in out


def test_info_and_bench_explain_a_bad_setting(capsys, monkeypatch):
    monkeypatch.setenv("GENAI_OPS_ISA", "avx1024")
    monkeypatch.setitem(LIBRARIES, "cpu", Library(LIBRARIES["cpu"].path, "cpu"))
    assert (main(["info"]), main(["bench"])) == (0, 2)
    for text in capsys.readouterr():
        assert "unavailable: with GENAI_OPS_ISA=avx1024" in text


def test_the_installed_script():
    script = sys.executable.rpartition("/")[0] + "/genai-ops"
    assert "back end cpu" in subprocess.check_output([script, "info"], text=True)


@pytest.mark.parametrize("how", ["script", "module"])
def test_ctrl_c_while_it_imports_is_one_line(tmp_path, how):
    (tmp_path / "torch.py").write_text("import os, time\nos.kill(os.getpid(), 2)\ntime.sleep(9)")
    script = [sys.executable.rpartition("/")[0] + "/genai-ops"]
    done = subprocess.run(
        [*(script if how == "script" else [sys.executable, "-m", "genai_ops.cli"]), "info"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (130, "genai-ops: interrupted\n")


def test_ctrl_c_that_a_library_disguises_is_one_line(monkeypatch, capsys):
    def run(_):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr(info, "run", run)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    assert (main(["info"]), capsys.readouterr().err) == (130, "genai-ops: interrupted\n")


def test_importing_the_package_leaves_ctrl_c_alone():
    code = (
        "import signal; a = signal.getsignal(2); import genai_ops; print(a == signal.getsignal(2))"
    )
    assert run_python(code) == "True\n"


def test_demo_without_a_network(tmp_path):
    code = "from genai_ops.cli import main; raise SystemExit(main(['demo']))"
    out = run_python(code, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert "Running the GEMM table alone (no network" in out
    assert len(table_rows(out)) == 4


def test_demo_with_a_folder_that_is_no_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "does not load as a causal language model" in capsys.readouterr().err


def test_demo_with_a_truncated_checkpoint(tmp_path, capsys):
    tiny_gpt2().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "does not load as a causal language model" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:quantize_model")
def test_a_model_that_stays_in_bf16_is_not_labelled_fp8():
    with pytest.raises(NotMeasured, match=r"no nn\.Linear layer to run in FP8"):
        language_model.in_both_precisions(torch.nn.Sequential(torch.nn.ReLU()))


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)
