"""The quantizers whose upstream signatures differ from ours."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops import quantize


def _triton_entry(op: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """The op, without the arguments that choose Triton and a device."""
    whole = inspect.signature(op)
    kept = [p for p in whole.parameters.values() if p.name not in ("use_triton", "output_device")]
    names = [each.name for each in kept]

    def entry(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if len(args) > len(names):
            raise TypeError(f"triton_{op.__name__} takes at most {len(names)} arguments")
        return op(**dict(zip(names, args, strict=False)), **kwargs)

    entry.__name__ = entry.__qualname__ = f"triton_{op.__name__}"
    vars(entry)["__signature__"] = whole.replace(parameters=kept)
    return entry


triton_quantize_fp8_row = _triton_entry(quantize.quantize_fp8_row)
triton_quantize_fp8_block = _triton_entry(quantize.quantize_fp8_block)
triton_quantize_fp8_group = _triton_entry(quantize.quantize_fp8_group)


def quantize_fp8_tensor(a: Tensor, use_triton: bool = True) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_tensor(a)


def triton_quantize_fp8_tensor(a: Tensor) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_tensor(a)


_library = torch.library.Library("genai_ops", "FRAGMENT")
# Programs that were exported earlier hold the second name.
for _name in ("mslk_quantize_fp8_tensor", "_mslk_quantize_fp8_tensor"):
    _library.define(f"{_name}(Tensor a, bool use_triton=True) -> (Tensor, Tensor)")
    _library.impl(_name, quantize_fp8_tensor, "CompositeImplicitAutograd")
