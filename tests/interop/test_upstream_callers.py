"""Code for FBGEMM, MSLK and TorchRec runs on our kernels. Each case needs its own process."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

import genai_ops
from support import run_python, run_script

HERE = Path(__file__).parent


@pytest.mark.parametrize("real_fbgemm", ["first", "later", "absent", "broken"])
def test_fbgemm_and_mslk_callers(real_fbgemm):
    assert run_script(HERE / "upstream_caller.py", real_fbgemm) == "done\n"


def test_torchao_runs_on_our_kernels():
    assert run_script(HERE / "torchao_caller.py") == "done\n"


def test_a_real_mslk_keeps_all_that_we_lack(tmp_path):
    """Its modules are laid out as the real ones, and do on import what those do."""
    for name, text in {
        "__init__": '__version__ = "1.2.0"',
        "conv": "def convolve(): ...",
        "gemm/__init__": """import torch
library = torch.library.Library("mslk", "FRAGMENT")
for op in ("f8f8bf16_rowwise", "theirs"):
    library.define(op + "(Tensor x) -> Tensor")
    library.impl(op, torch.neg, "CPU")
    torch.library.register_fake("mslk::" + op, torch.empty_like)""",
        "gemm/triton/__init__": "def matmul(): ...",
        "moe/__init__": "from .activation import silu_mul\ndef route(): ...",
        "moe/activation": "def silu_mul(): ...",
        "quantize/__init__": "",
        "quantize/shuffle": "from .triton.fp8_quantize import quantize_fp8_row\n"
        "def their_shuffle(): return 4",
        "quantize/triton/__init__": "",
        "quantize/triton/fp8_quantize": "def quantize_fp8_row(): ...\ndef scale_fp8_row(): ...",
    }.items():
        (path := tmp_path / f"mslk/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    code = """
import torch, genai_ops
genai_ops.compat.install()
import mslk
from mslk.conv import convolve
from mslk.gemm.triton import matmul
from mslk.moe import route, silu_mul
from mslk.quantize.shuffle import ck_preshuffle, their_shuffle, quantize_fp8_row
from mslk.quantize.triton.fp8_quantize import scale_fp8_row
assert (silu_mul, quantize_fp8_row) == (genai_ops.silu_mul, genai_ops.quantize_fp8_row)
assert torch.ops.mslk.f8f8bf16_rowwise is torch.ops.genai_ops.f8f8bf16_rowwise
print(mslk.__version__, their_shuffle(), int(torch.ops.mslk.theirs(torch.ones(()))))
"""
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "1.2.0 4 -1\n"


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
