"""Lets an op take NumPy and CuPy arrays, without a copy, and return the same kind."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from genai_ops.runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES
from genai_ops.runtime.extras import require

Function = TypeVar("Function", bound=Callable[..., Any])
_OUTPUTS = ("output", "out")
_OTHERS = (torch.float64, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
_E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)  # Torch 2.6 lacks it.
_DTYPES = {
    str(each).removeprefix("torch."): each for each in (*FLOAT_DTYPES, *FP8_DTYPES, _E8M0, *_OTHERS)
}
# Neither library hands torch the types of ml_dtypes, so their bits travel as these.
_BITS = {1: "uint8", 2: "int16"}


def _library_of(value: object) -> ModuleType | None:
    if isinstance(value, (list, tuple)):
        return _library_of(value[0]) if value else None
    libraries = filter(None, map(sys.modules.get, ("numpy", "cupy")))
    return next((each for each in libraries if isinstance(value, each.ndarray)), None)


def _is_from_ml_dtypes(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize <= 2 and dtype != torch.float16


class _Call:
    def __init__(self, op: str, library: ModuleType) -> None:
        self.op, self.library, self.numpy = op, library, sys.modules["numpy"]
        self.given: list[tuple[Tensor, Any]] = []

    def torch_dtype(self, name: str, dtype: Any) -> torch.dtype:
        dtype = self.numpy.dtype(dtype)
        if not dtype.isnative or dtype.name not in _DTYPES:
            raise TypeError(f"{self.op}: {name} has dtype {dtype}, which no op takes")
        return _DTYPES[dtype.name]

    def tensor(self, name: str, array: Any, is_written: bool) -> Tensor:
        dtype = self.torch_dtype(name, array.dtype)
        bits = array.view(_BITS[dtype.itemsize]) if _is_from_ml_dtypes(dtype) else array
        is_read_only = self.library is self.numpy and not array.flags.writeable
        is_awkward = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        if name in _OUTPUTS and (is_read_only or is_awkward):
            raise ValueError(f"{self.op}: {name} must be writeable, with strides that go forwards")
        if is_awkward or (is_read_only and is_written):  # No tensor has such strides.
            bits = bits.copy()
        elif is_read_only:  # Torch warns of these, lest they be written.
            interface = bits.__array_interface__
            writeable = interface | {"data": (interface["data"][0], False)}
            bits = self.numpy.asarray(SimpleNamespace(owner=bits, __array_interface__=writeable))
        tensor = (torch.from_numpy if self.library is self.numpy else from_dlpack)(bits).view(dtype)
        self.given.append((tensor, array))
        return tensor

    def argument(self, name: str, value: Any, annotation: str) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.argument(f"{name}[{i}]", each, annotation) for i, each in enumerate(value)]
        if isinstance(value, self.numpy.generic):
            if "Tensor" not in annotation:
                return value.item()
            value = self.library.asarray(value)
        if isinstance(value, self.library.ndarray):
            return self.tensor(name, value, name in ("indices", "offsets") and self.op == "forward")
        if isinstance(value, Tensor) or _library_of(value):
            kind = type(value).__module__.partition(".")[0]
            raise TypeError(
                f"{self.op}: {name} is from {kind}, "
                f"but the first argument is from {self.library.__name__}"
            )
        if "dtype" in annotation and isinstance(value, type | self.numpy.dtype):
            return self.torch_dtype(name, value)
        return value

    def result(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(self.result, value))
        if not isinstance(value, Tensor):
            return value
        for tensor, array in self.given:
            if tensor is value:
                return array
        if value.is_cuda and self.library is self.numpy:
            raise ValueError(
                f"{self.op}: the result is on {value.device}, where NumPy cannot reach"
            )
        bits, name = value.detach(), str(value.dtype).removeprefix("torch.")
        if _is_from_ml_dtypes(value.dtype):
            bits = bits.view(getattr(torch, _BITS[value.dtype.itemsize]))
        array = bits.numpy() if self.library is self.numpy else self.library.from_dlpack(bits)
        if bits.dtype == value.dtype or name not in _DTYPES:  # Pairs of FP4 stay bytes.
            return array
        return array.view(getattr(require("ml_dtypes", "numpy"), name))


def _on_cupys_stream(stack: ExitStack, cupy: ModuleType, device: Any) -> None:
    stack.enter_context(device)
    if pointer := cupy.cuda.get_current_stream().ptr:
        stream: torch.cuda.Stream = torch.cuda.ExternalStream(pointer, device.id)
    else:
        stream = torch.cuda.default_stream(device.id)
    stack.enter_context(torch.cuda.stream(stream))


def are_arrays(first: object) -> bool:
    """A call's first argument says which kind they all are."""
    if isinstance(first, Tensor) or torch.compiler.is_compiling():
        return False
    return _library_of(first) is not None


def call_with_arrays(function: Callable[..., Any], first: Any, args: Any, kwargs: Any) -> Any:
    library: Any = _library_of(first)
    signature, call = inspect.signature(function), _Call(function.__name__, library)
    with ExitStack() as stack:
        if library is not call.numpy:
            array = first[0] if isinstance(first, (list, tuple)) else first
            _on_cupys_stream(stack, library, array.device)
        arguments = {
            name: call.argument(name, value, str(signature.parameters[name].annotation))
            for name, value in signature.bind(*args, **kwargs).arguments.items()
        }
        return call.result(function(**arguments))


def takes_arrays(function: Function) -> Function:
    """For a function or a method that is not an op."""
    names = list(inspect.signature(function).parameters)
    place = int(names[0] == "self")
    name = names[place]

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first = args[place] if len(args) > place else kwargs.get(name)
        if are_arrays(first):
            return call_with_arrays(function, first, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile limits how often one piece of code is compiled, so each needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(wrapper))
