"""Registers every schema under torch.ops.genai_ops, with its kernel and its fake kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from genai_ops import _core, _fakes
from genai_ops._backends import backend_for
from genai_ops._schemas import SCHEMAS

Kernel = Callable[..., Any]

ops = torch.ops.genai_ops
# torch.library.custom_op would cost five times as much for each call.
_library = torch.library.Library("genai_ops", "DEF")  # The ops last as long as this object.


def _arguments(name: str) -> list[torch._C.Argument]:
    return getattr(ops, name).default._schema.arguments


def _checking_devices(op: str, names: list[str], fake: Kernel) -> Kernel:
    """One meta tensor sends a whole call to the fake kernel, which would hide the mistake."""

    def checked(*args: Any) -> Any:
        devices = {}
        for name, value in zip(names, args, strict=False):
            if isinstance(value, Tensor):
                devices[name] = value.device
            elif isinstance(value, list):
                tensors = ((i, item) for i, item in enumerate(value) if isinstance(item, Tensor))
                devices |= {f"{name}[{i}]": tensor.device for i, tensor in tensors}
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
        getattr(ops, f"_{op}_into").default(*args)
        return args[place]

    _library.impl(op, composite, "CompositeImplicitAutograd")


_core.set_backend_resolver(backend_for)
for _op, _schema in SCHEMAS.items():
    if _schema.endswith("(a!)"):
        _define_returning_its_output(_op, _schema)
    else:
        _define(_op, _schema, _op)
