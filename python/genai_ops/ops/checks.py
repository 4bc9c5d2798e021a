"""Checks for the functions that are written in Python. Their errors read as the core's do."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from genai_ops.runtime.tensors import require_dense


def require_tensor(
    caller: str, name: str, value: Any, dtypes: Sequence[torch.dtype] | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{caller}: {name} must be a tensor, not {type(value).__name__}")
    require_dense(caller, name, value)
    if dtypes is not None and value.dtype not in dtypes:
        allowed = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"{caller}: {name} has dtype {value.dtype}, but must be {allowed}")


def refuse_shape(caller: str, name: str, tensor: Tensor, need: str) -> NoReturn:
    raise ValueError(f"{caller}: {name} has shape {list(tensor.shape)}, but {need}")


def require_same_device(caller: str, **tensors: Tensor) -> None:
    first, *others = tensors
    for name in others:
        if tensors[name].device != tensors[first].device:
            raise ValueError(
                f"{caller}: {name} is on {tensors[name].device}, "
                f"but {first} is on {tensors[first].device}"
            )


def require_integer(caller: str, name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{caller}: {name} is {value!r}, but must be an integer")


def require_multiple(caller: str, name: str, value: Any, unit: int) -> None:
    require_integer(caller, name, value)
    if value < 1 or value % unit:
        raise ValueError(f"{caller}: {name} is {value}, but must be a positive multiple of {unit}")
