"""Registers every schema under torch.ops.genai_ops, with its kernel and its fake kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from genai_ops import _core, _fakes
from genai_ops._backends import backend_for
from genai_ops._schemas import SCHEMAS
from genai_ops._tensors import named_tensors, require_dense

Kernel = Callable[..., Any]

ops = torch.ops.genai_ops
# torch.library.custom_op would cost five times as much for each call.
_library = torch.library.Library("genai_ops", "DEF")  # The ops last as long as this object.
_TAKES_A_FLAT_OUTPUT = "bf16bf16bf16_grouped_stacked"  # As MSLK's does.


def _arguments(name: str) -> list[torch._C.Argument]:
    return getattr(ops, name).default._schema.arguments


def _checking_devices(op: str, names: list[str], fake: Kernel) -> Kernel:
    """One meta tensor sends a whole call to the fake kernel, which would hide the mistake."""

    def checked(*args: Any) -> Any:
        devices = {
            label: tensor.device
            for name, value in zip(names, args, strict=False)
            for label, tensor in named_tensors(name, value)
        }
        for name, device in devices.items():
            first = next(iter(devices))
            if device != devices[first]:
                raise ValueError(f"{op}: {name} is on {device}, but {first} is on {devices[first]}")
        try:
            return fake(*args)
        except (IndexError, ValueError, ZeroDivisionError) as error:
            raise ValueError(
                f"{op}: these arguments give the result no shape ({error}); "
                "a call on real tensors names the one at fault"
            ) from error

    return checked


def _refuse_nested_tensors(name: str, caller: str, arguments: list[str]) -> None:
    """Torch's own error lists every dispatch key, and names no argument."""

    def refuse(*values: Any) -> None:
        for argument, value in zip(arguments, values, strict=False):
            for label, tensor in named_tensors(argument, value):
                require_dense(caller, label, tensor)

    for key in ("AutogradNestedTensor", "NestedTensorCPU", "NestedTensorCUDA"):
        _library.impl(name, refuse, key)
    torch.library.register_torch_dispatch(
        f"genai_ops::{name}", NestedTensor, lambda *call: refuse(*call[3]), lib=_library
    )


def _define(name: str, schema: str, op: str) -> None:
    """Defines `name`, to run the core's kernel for `op`."""
    tags = [torch.Tag.pt2_compliant_tag]
    if "_rounding" in schema:
        tags.append(torch.Tag.nondeterministic_seeded)
    _library.define(name + schema, tags=tags)
    _library.impl(name, getattr(_core, op), "CompositeExplicitAutograd")
    fake = _fakes.no_result if schema.endswith("-> ()") else getattr(_fakes, op)
    names = [argument.name for argument in _arguments(name)]
    torch.library.register_fake(
        f"genai_ops::{name}", _checking_devices(op, names, fake), lib=_library
    )
    _refuse_nested_tensors(name, "Fp8Linear" if op.startswith("_packed") else op, names)


def _unflattened(output: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """A flat output of the right size as [M, N]. Any other is left for the core to judge."""
    ranks = [getattr(each, "ndim", None) for each in (output, x, w)]
    if ranks == [1, 2, 3] and output.shape[0] == x.shape[0] * w.shape[1]:
        return output.view(x.shape[0], w.shape[1])
    return output


def _define_returning_its_output(op: str, schema: str) -> None:
    """torch.compile cannot trace a kernel that returns its argument.

    So the op is a composite: of one that only writes, or, given no output, one that only returns.
    """
    inputs = schema.partition(" -> ")[0]
    _library.define(op + schema, tags=[torch.Tag.pt2_compliant_tag])
    _define(f"_{op}_into", f"{inputs} -> ()", op)
    if "(a!)?" in inputs:
        _define(f"_{op}_new", f"{inputs.replace('(a!)', '')} -> Tensor", op)
    place = [argument.alias_info is not None for argument in _arguments(op)].index(True)

    def composite(*args: Any) -> Tensor:
        if "(a!)?" in inputs and (len(args) <= place or args[place] is None):
            return getattr(ops, f"_{op}_new").default(*args)
        output = _unflattened(args[place], *args[:2]) if op == _TAKES_A_FLAT_OUTPUT else args[place]
        getattr(ops, f"_{op}_into").default(*args[:place], output, *args[place + 1 :])
        return output

    _library.impl(op, composite, "CompositeImplicitAutograd")


_core.set_backend_resolver(backend_for)
for _op, _schema in SCHEMAS.items():
    if _schema.endswith("(a!)"):
        _define_returning_its_output(_op, _schema)
    else:
        _define(_op, _schema, _op)
