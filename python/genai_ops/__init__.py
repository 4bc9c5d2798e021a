"""Low-precision GEMM, mixture-of-experts, quantization and embedding kernels."""

from genai_ops import _startup  # isort: skip  # Before anything that is slow to import.

from importlib.metadata import version
from typing import TYPE_CHECKING

from genai_ops import _moved, compat, nn, ops, reference, tbe, weights
from genai_ops.checkpoints import load_model, save_model
from genai_ops.checkpoints.models import quantize_head, quantize_model
from genai_ops.compat.experts import offer_experts as _offer_experts
from genai_ops.compat.peft import support_peft as _support_peft
from genai_ops.compat.renames import keep_old_names as _keep_old_names
from genai_ops.explaining import explain
from genai_ops.nn.acceleration import accelerate, unfused_blocks
from genai_ops.nn.moe import fused_moe
from genai_ops.nn.selection import skipped_layers
from genai_ops.ops import *
from genai_ops.runtime import extras as _extras
from genai_ops.runtime.backends import (
    backends,
    counts_were_clamped,
    debug_mode,
    default_fp8,
    use_backend,
    use_fp8,
)

if TYPE_CHECKING:
    from genai_ops.checkpoints.quantizer import GenAIOpsConfig
else:

    def __getattr__(name: str) -> object:
        if name != "GenAIOpsConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            _extras.require_transformers(name)
        except ImportError:  # `from genai_ops import *` must work, so only its use fails.
            return lambda *_, **__: _extras.require_transformers(name)
        from genai_ops.checkpoints import quantizer  # Transformers takes seconds to import.

        return quantizer.GenAIOpsConfig


__version__ = version("genai-ops")
__all__ = [
    "GenAIOpsConfig",
    "accelerate",
    "backends",
    "compat",
    "counts_were_clamped",
    "debug_mode",
    "default_fp8",
    "explain",
    "fused_moe",
    "load_model",
    "nn",
    "quantize_head",
    "quantize_model",
    "reference",
    "save_model",
    "skipped_layers",
    "tbe",
    "unfused_blocks",
    "use_backend",
    "use_fp8",
    "weights",
]
__all__ += vars(ops)["__all__"]
_keep_old_names(globals())
_moved.keep_old_paths()
_support_peft()
_offer_experts()
