"""Code for FBGEMM, MSLK and TorchRec runs on our kernels. Each case needs its own process."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

import genai_ops
from support import run_script

HERE = Path(__file__).parent


@pytest.mark.parametrize("real_fbgemm", ["first", "later", "absent", "broken"])
def test_fbgemm_and_mslk_callers(real_fbgemm):
    assert run_script(HERE / "upstream_caller.py", real_fbgemm) == "done\n"


def test_it_is_too_late_once_the_real_gen_ai_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu.experimental.gen_ai", ModuleType("the real one"))
    with pytest.raises(RuntimeError, match=r"gen_ai is imported already; call install\(\) before"):
        genai_ops.compat.install()
    assert "mslk" not in sys.modules


def test_a_torchrec_dlrm_predicts_the_same():
    assert run_script(HERE / "torchrec_caller.py").endswith("done\n")


def test_without_torchrec(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrec", None)
    with pytest.raises(ImportError, match=r"pip install 'genai-ops\[torchrec\]'"):
        genai_ops.compat.install_in_torchrec()
