"""The packers of auto-round, AutoAWQ, ModelOpt and Quark, which `make setup` puts in .venv/apart.

They come without their dependencies, so no package's `__init__` runs, and what a packer imports
but does not use is a mock. One that is missing is an error.
"""

import importlib
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

APART = Path(sys.prefix, "apart")


@contextmanager
def _bare(*packages, mocked=()):
    names = {".".join(each.split(".")[:depth]) for each in packages for depth in range(1, 6)}
    for name in names:
        if not (folder := APART.joinpath(*name.split("."))).is_dir():
            raise FileNotFoundError(f"{folder} is missing; run make setup")
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    sys.modules.update({name: mock.MagicMock() for name in mocked})
    try:
        yield
    finally:
        for name in [each for each in sys.modules if each.partition(".")[0] in names]:
            del sys.modules[name]


@cache
def gptq_layer(checkpoint_format):
    with _bare("auto_round.utils", "auto_round_extension.torch"):
        sys.modules["auto_round.utils"].get_packing_device = lambda _: "cpu"
        name = {"gptq": "qlinear_torch_zp", "gptq_v2": "qlinear_torch"}[checkpoint_format]
        return importlib.import_module(f"auto_round_extension.torch.{name}").QuantLinear


@cache
def awq_gemm():
    with _bare("awq.utils", "awq.modules.linear"):
        return importlib.import_module("awq.modules.linear.gemm")


@cache
def nvfp4_tensor():
    home = "modelopt.torch.quantization"
    unused = [f"{home}.config", f"{home}.backends.utils"]
    unused += ["modelopt.torch.utils", "modelopt.torch.utils.network"]
    with _bare(f"{home}.qtensor", f"{home}.utils", mocked=unused):
        helpers = vars(importlib.import_module(f"{home}.utils.core_utils"))
        vars(sys.modules[f"{home}.utils"]).update({k: v for k, v in helpers.items() if k[0] != "_"})
        return importlib.import_module(f"{home}.qtensor.nvfp4_tensor").NVFP4QTensor


@cache
def quark_fp4():
    unused = [f"quark.torch.quantization.{each}" for each in ("config.type", "constants", "utils")]
    with _bare("quark.torch.utils", mocked=[*unused, "quark.torch.utils.numerics"]):
        return importlib.import_module("quark.torch.utils.pack").Pack_fp4("per_group", "fp4")
