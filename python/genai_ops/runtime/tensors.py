"""Checks for Python code that reads a caller's tensor. Torch itself would crash on some."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor


def _span(tensor: Tensor) -> int:
    """Bytes from its first element to the end of its last."""
    steps = (
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (sum(steps) + 1) * tensor.itemsize if tensor.numel() else 0


def _has_own_memory(tensor: Tensor) -> bool:
    """A subclass that takes over dispatch, such as a fake tensor, may have none."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_meta


def require_dense(caller: str, name: str, tensor: Tensor) -> None:
    """The same conditions as core/call.cpp's. `caller` may be empty."""
    if torch.compiler.is_compiling():
        return
    label = f"{caller}: {name}" if caller else name
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        kind = (
            "nested" if tensor.is_nested else tensor.dtype if tensor.is_quantized else tensor.layout
        )
        raise TypeError(f"{label} must be a dense tensor, not a {kind} one")
    with suppress(NotImplementedError):  # torch.func's wrappers show no storage.
        if _has_own_memory(tensor) and (span := _span(tensor)):
            first = tensor.storage_offset() * tensor.itemsize
            if first + span > tensor.untyped_storage().nbytes():
                raise ValueError(
                    f"{label} {list(tensor.shape)} has no memory behind it: "
                    "its storage was freed or shrunk"
                )


def named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """An argument's tensor, or those of its list."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from named_tensors(f"{name}[{index}]", item)


def safe_to_copy(source: Tensor, to: Tensor, overwritten: list[Tensor]) -> Tensor:
    """`source`, or a clone if filling `overwritten`, which holds `to`, could change it first."""
    if not _has_own_memory(source):
        return source
    start, end = source.data_ptr(), source.data_ptr() + _span(source)
    if (start, source.stride(), source.dtype) == (to.data_ptr(), to.stride(), to.dtype):
        return source
    overlaps = any(
        start < each.data_ptr() + _span(each) and each.data_ptr() < end
        for each in overwritten
        if _has_own_memory(each) and each.device == source.device
    )
    return source.clone() if overlaps else source
