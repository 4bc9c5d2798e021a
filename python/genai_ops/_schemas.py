"""The one list of op schemas, and their registration under torch.ops.genai_ops."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from genai_ops import _core, _fakes
from genai_ops._backends import backend_for

_Q4 = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale"
_BIAS_FAST = "Tensor? bias=None, bool use_fast_accum=True"

SCHEMAS = {
    "f8f8bf16_rowwise": f"({_Q4}, {_BIAS_FAST}) -> Tensor",
    "f8f8bf16_rowwise_out": f"({_Q4}, Tensor(a!) output, {_BIAS_FAST}) -> ()",
    "f8f8f16_rowwise": f"({_Q4}, {_BIAS_FAST}) -> Tensor",
    "bf16f8bf16_rowwise": "(Tensor X, Tensor WQ, Tensor w_scale, Tensor? bias=None) -> Tensor",
    "bf16bf16bf16": "(Tensor X, Tensor W, Tensor? bias=None) -> Tensor",
    "quantize_fp8_row": (
        "(Tensor a, Tensor? scale_ub=None, Tensor? zero_start_index_M=None, bool use_triton=True,"
        " Device? output_device=None, int? align_rows_to=None, float? eps_opt=0.001953125)"
        " -> (Tensor, Tensor)"
    ),
    "quantize_fp8_per_row": (
        "(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, ScalarType? output_dtype=None,"
        " bool stochastic_rounding=False) -> Tensor[]"
    ),
    "dequantize_fp8_row": "(Tensor xq, Tensor x_scale) -> Tensor",
    "_packed_linear": (
        "(Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, int out_features,"
        " int in_features, bool quantize_input) -> Tensor"
    ),
}

ops = torch.ops.genai_ops


def _checking_devices(op: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor sends a whole call to the fake kernel, which would hide the mistake."""
    names = [argument.name for argument in getattr(ops, op).default._schema.arguments]

    @wraps(fake)
    def checked(*args: Any) -> Any:
        for name, value in zip(names, args, strict=False):
            if isinstance(value, torch.Tensor) and value.device != args[0].device:
                raise ValueError(
                    f"{op}: {name} is on {value.device}, but {names[0]} is on {args[0].device}"
                )
        return fake(*args)

    return checked


def _register() -> torch.library.Library:
    _core.set_backend_resolver(backend_for)
    # torch.library.custom_op would cost five times as much for each call.
    library = torch.library.Library("genai_ops", "DEF")
    for op, schema in SCHEMAS.items():
        tags = [torch.Tag.pt2_compliant_tag]
        if "stochastic_rounding" in schema:
            tags.append(torch.Tag.nondeterministic_seeded)
        library.define(op + schema, tags=tags)
        library.impl(op, getattr(_core, op), "CompositeExplicitAutograd")
        fake = _checking_devices(op, getattr(_fakes, op))
        torch.library.register_fake(f"genai_ops::{op}", fake, lib=library)
    return library


_library = _register()  # The ops last as long as this object.
