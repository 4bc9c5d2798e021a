"""Answers to the names of FBGEMM GenAI and MSLK."""

import importlib
import importlib.abc
import importlib.util
import sys
import warnings
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from genai_ops import ops
from genai_ops.compat import quantizers, triton_gemms
from genai_ops.ops.quantize import TRITON_MODULES
from genai_ops.ops.registry import FUNCTIONS, UPSTREAM

_GUIDE = "docs/migration.md lists what it has"
_SHIMS = {name: shim for name, shim in vars(quantizers).items() if "quantize_fp8_" in name}


def _ours(*names: str) -> dict[str, Any]:
    """Upstream makes some of them private, with an underscore."""
    return {name: getattr(ops, name.lstrip("_")) for name in names}


_SHUFFLE = _ours(
    "ck_preshuffle",
    "int4_row_quantize",
    "int4_row_quantize_zp",
    "pack_int4",
    "preshuffle_b_mfma",
    "quantize_int4_preshuffle",
)
_FP4 = _ours(
    "RoundingMode",
    "_from_blocked",
    "_to_blocked",
    "calculate_group_max",
    "nvfp4_quantize_stacked",
    "triton_quantize_mx4",
    "triton_quantize_mx4_unpack",
    "triton_quantize_nvfp4",
)
# What they hold besides the ops. MSLK's `shuffle` imports from `fp8_quantize`, so that comes first.
_MODULES: dict[str, dict[str, Any]] = {
    "fbgemm_gpu.experimental.gen_ai": {},
    "fbgemm_gpu.experimental.gen_ai.quantize": _SHUFFLE,
    "mslk.conv": {},
    "mslk.gemm": {},
    **dict.fromkeys(TRITON_MODULES, _SHIMS),
    "fbgemm_gpu.experimental.gemm.triton_gemm.fp4_quantize": _FP4,
    "mslk.gemm.triton.fp8_gemm": _ours("to_mxfp8"),
    "mslk.quantize.shuffle": _SHUFFLE,
    "mslk.quantize.triton.fp4_quantize": _FP4,
    "mslk.quantize.triton.fp4_utils": _ours(
        "dequantize_mx4", "dequantize_nvfp4", "fp4_to_float", "global_scale_nvfp4"
    ),
    "mslk.quantize.triton.quantize_kernels.mx4_stacked": _ours("quantize_mx4_stacked"),
}
_MODULES["fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm"] = _SHIMS | _ours("to_mxfp8")
_MODULES |= {name: _MODULES.get(name, {}) | held for name, held in triton_gemms.MODULES.items()}
# Only for a stand-in. Torchao wants this version before it quantizes to NVFP4 with no global scale.
_PLACEHOLDERS: dict[str, dict[str, Any]] = {"mslk": {"__version__": "1.1.0"}}


class _StandIn(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name, "genai_ops stands in for this module.")
        # Python shows the file when `from ... import` fails, and drops the message below.
        origin = f"genai_ops stands in for it; {_GUIDE}"
        spec = ModuleSpec(name, None, origin=origin, is_package=True)
        spec.has_location = True
        vars(self).update(_PLACEHOLDERS.get(name, {}), __path__=[], __spec__=spec, __file__=origin)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"genai_ops stands in for {self.__name__}, and has no {name}; {_GUIDE}"
        )


class _Lacking(importlib.abc.MetaPathFinder):
    """Explains a failed import. It is asked last."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        # A package that only asks whether the module is there expects None.
        is_a_question = sys._getframe(2).f_code is importlib.util.find_spec.__code__
        if not is_a_question and isinstance(sys.modules.get(name.rpartition(".")[0]), _StandIn):
            raise ModuleNotFoundError(f"genai_ops has no stand-in for {name}; {_GUIDE}", name=name)


class _Namespace(torch._ops._OpNamespace):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"there is no torch.ops.{self.name}.{name}: genai_ops lacks that op; {_GUIDE}"
            ) from None


def _provide(name: str) -> ModuleType:
    """The real module if it imports, and otherwise a stand-in."""
    parent_name, _, child = name.rpartition(".")
    parent = _provide(parent_name) if parent_name else None
    if sys.modules.get(name) is None:
        try:
            if not isinstance(parent, _StandIn) and importlib.util.find_spec(name):
                importlib.import_module(name)
        except Exception as error:  # Such as an undefined symbol, under another torch than its own.
            warnings.warn(
                f"{name} does not import ({error}), so genai_ops stands in for it", stacklevel=1
            )
        if sys.modules.get(name) is None:
            sys.modules[name] = _StandIn(name)
    if parent:
        setattr(parent, child, sys.modules[name])
    return sys.modules[name]


@cache
def install() -> None:
    """Make FBGEMM GenAI's and MSLK's imports and `torch.ops` names run our kernels.

    Nothing is defined in their namespaces, since torch aborts on a second definition: each name
    only points at ours. A real `fbgemm_gpu` or `mslk` keeps whatever we do not have.
    """
    modules = [name for name in _MODULES | UPSTREAM if not name.startswith("torch.ops.")]
    for name in set(modules) - {"mslk.conv"}:  # Nothing of ours goes into that one.
        if sys.modules.get(name) is not None:
            raise RuntimeError(
                f"compat.install: the real {name} is imported already; call install() before that"
            )
    # A real package defines its ops now, before their names are taken.
    for name in modules:
        vars(_provide(name)).update(_MODULES.get(name, {}) | UPSTREAM.get(name, {}))
    sys.meta_path.append(_Lacking())
    ours = {op: getattr(torch.ops.genai_ops, op) for op in FUNCTIONS}
    triton = {op: ours[op] for op in UPSTREAM["torch.ops.triton"]} | triton_gemms.TRITON_OPS
    triton["quantize_fp8_tensor"] = torch.ops.genai_ops.mslk_quantize_fp8_tensor
    for name, members in (("fbgemm", ours), ("mslk", ours), ("triton", triton)):
        namespace = getattr(torch.ops, name)
        namespace.__class__ = _Namespace
        vars(namespace).update(members)
