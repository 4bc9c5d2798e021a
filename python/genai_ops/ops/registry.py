"""Makes an op from its one declaration: a typed function with a docstring and a decorator.

The signature gives the torch schema, and the function that callers get. That calls the kernel
directly when nothing would notice, and also takes NumPy and CuPy arrays.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils import _pytree as pytree

from genai_ops.ops import derivatives
from genai_ops.runtime import arrays, core, eager  # noqa: F401  # _CALLER uses them.
from genai_ops.runtime.backends import backend_for
from genai_ops.runtime.tensors import named_tensors, require_dense

Function = TypeVar("Function", bound=Callable[..., Any])
Kernel = Callable[..., Any]
Rule = Callable[[Any], Any]
"""Takes a call's arguments, as attributes of one object."""

ops = torch.ops.genai_ops
# torch.library.custom_op would cost five times as much for each call.
_library = torch.library.Library("genai_ops", "DEF")  # The ops last as long as this object.
core.set_backend_resolver(backend_for)
SCHEMAS: dict[str, str] = {}
DECLARED: dict[str, Kernel] = {}
"""For each torch op that a program can hold, the function that declares it."""
FUNCTIONS: dict[str, Kernel] = {}
"""Each public op, by name."""
UPSTREAM: dict[str, dict[str, Kernel]] = {}
"""The ops that each module or `torch.ops` namespace of FBGEMM and MSLK holds, by name."""

# Written out for each op, since binding *args and **kwargs by hand would slow every call.
_CALLER = """
def close_over(kernel, overload):
    def {name}({arguments}):
        if {is_direct}:
            result = kernel({arguments})
            if result is not NotImplemented:  # Else the dispatcher converts an argument, or raises.
                return result
        if arrays.are_arrays({first}):
            return arrays.call_with_arrays({name}, {first}, ({arguments},), {{}})
        return overload({arguments})
    return {name}
"""
_TYPES = {Tensor: "Tensor", torch.dtype: "ScalarType", torch.device: "Device", NoneType: "()"}
_TYPES |= {kind: kind.__name__ for kind in (int, float, bool, str)}


def _any_leaf_requires_grad(*args: Any) -> bool:
    return pytree.tree_any_only(Tensor, lambda tensor: tensor.requires_grad, args)


# Torch 2.6 lacks the faster one.
_any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_leaf_requires_grad)


def _type(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:  # Torch converts the later types to the first, as a str to a device.
        return _type(parts[0]) + "?" * (NoneType in parts)
    if origin is tuple:
        return f"({', '.join(map(_type, parts))})"
    if origin in (list, Sequence):
        return f"{_type(parts[0])}[]"
    if annotation not in _TYPES:
        raise TypeError(f"an op cannot take or return {annotation!r}, which has no schema type")
    return _TYPES[annotation]


@dataclass
class op:
    """Declares an op. With `fake`, its kernel is the core's function of the same name.

    Without, the function's body composes the op from others, and is traced through.

    A name that starts with an underscore is no function of `genai_ops`. Exported programs hold such
    ops too, so torch knows each by a public name, without the underscore.
    """

    fake: Rule | None = None
    """Gives empty results, for tracing. The core validates."""
    writes: Sequence[str] = ()
    """The tensors that it writes to."""
    output: str = ""
    """A tensor that it writes to and returns."""
    output_view: Rule | None = None
    """Gives the view of `output` to write to and return."""
    symbolic: Sequence[str] = ()
    """The integers that tracing leaves variable."""
    is_random: bool = False
    buffers: Sequence[str] = ()
    """A module's own tensors. A direct call checks less of them, to save time."""
    caller: Rule | None = None
    """Gives the name that its errors start with, if not its own."""
    upstream: Sequence[str] = ()
    """Where `compat.install` puts it, besides `torch.ops.fbgemm` and `torch.ops.mslk`."""
    gradients: derivatives.Gradients | None = None
    """Any other derivative is an error."""
    recomputed: Rule | None = None
    """In place of `gradients`: the same result from ops that have them, for the backward pass."""
    in_python: bool = False
    """Its kernel is the function's body, which is not traced through."""
    is_retired: bool = False
    """Only programs that were exported earlier hold it, so it needs no public name."""

    def __call__(self, declared: Function) -> Function:
        name = self._name = declared.__name__
        self._declared = declared
        signature = inspect.signature(declared, eval_str=True)
        self._parameters = signature.parameters
        self._defaults = tuple(each.default for each in self._parameters.values())
        schema = SCHEMAS[name] = self._schema(signature.return_annotation or NoneType)
        self._sparse_lists = [
            index
            for index, each in enumerate(self._parameters.values())
            if _type(each.annotation) == "Tensor?[]"
        ]
        kernel = getattr(core, name) if self.fake and not self.in_python else declared
        if self.output:
            self._define_returning_its_output(schema, kernel)
        else:
            self._define(name, schema, kernel, self.fake)
        function = self._function(declared, kernel)
        if not name.startswith("_"):
            FUNCTIONS[name] = function
        for home in self.upstream:
            UPSTREAM.setdefault(home, {})[name] = function
        return cast(Function, function)

    def _schema(self, result: Any) -> str:
        """`torch.library.infer_schema` would change the released schemas."""
        types = {name: _type(each.annotation) for name, each in self._parameters.items()}
        for index, name in enumerate([self.output] if self.output else self.writes):
            types[name] = types[name].replace("Tensor", f"Tensor({chr(ord('a') + index)}!)")
        types |= {name: types[name].replace("int", "SymInt") for name in self.symbolic}
        arguments = (
            f"{types[name]} {name}" + f"={each.default!r}" * (each.default is not each.empty)
            for name, each in self._parameters.items()
        )
        return f"({', '.join(arguments)}) -> {'Tensor(a!)' if self.output else _type(result)}"

    def _completed(self, args: Sequence[Any]) -> list[Any]:
        """The dispatcher drops trailing defaults, and AOTInductor gives None for an empty list."""
        whole = [*args, *self._defaults[len(args) :]]
        for index in self._sparse_lists:
            whole[index] = whole[index] or []
        return whole

    def _named(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._parameters, self._completed(args), strict=True))

    def _public(self, name: str) -> str:
        return name if self.is_retired else name.removeprefix("_")

    def _define(self, own_name: str, schema: str, kernel: Kernel, fake: Rule | None) -> None:
        name = self._public(own_name)
        tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * self.is_random]
        _library.define(name + schema, tags=tags)
        key = "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd"
        _library.impl(name, lambda *args: kernel(*self._completed(args)), key)
        path, overload = f"genai_ops::{name}", getattr(ops, name).default
        DECLARED[name] = self._declared
        if name != own_name:  # Programs that were exported earlier hold that.
            _library.define(own_name + schema, tags=tags)
            _library.impl(own_name, overload, "CompositeImplicitAutograd")
        if not fake:
            return
        _library.impl(name, functools.partial(self._record, overload), "Autograd")
        torch.library.register_fake(path, lambda *args: self._run_fake(fake, args), lib=_library)
        for key in ("AutogradNestedTensor", "NestedTensorCPU", "NestedTensorCUDA"):
            _library.impl(name, self._refuse_nested, key)
        torch.library.register_torch_dispatch(
            path, NestedTensor, lambda *call: self._refuse_nested(*call[3]), lib=_library
        )

    def _define_returning_its_output(self, schema: str, kernel: Kernel) -> None:
        """torch.compile cannot trace a kernel that returns its argument.

        So the op is a composite: of one that only writes or, with no output, one that only returns.
        """
        inputs, into, new = schema.partition(" -> ")[0], f"_{self._name}_into", f"_{self._name}_new"
        self._define(into, f"{inputs} -> ()", kernel, lambda _: None)
        if is_optional := "(a!)?" in inputs:
            self._define(new, f"{inputs.replace('(a!)', '')} -> Tensor", kernel, self.fake)

        def composite(*args: Any) -> Tensor:
            named = self._named(args)
            if is_optional and named[self.output] is None:
                return getattr(ops, self._public(new)).default(*args)
            if self.output_view:
                named[self.output] = self.output_view(SimpleNamespace(**named))
            getattr(ops, self._public(into)).default(*named.values())
            # The caller's own tensor stays out of the graph, so that it can be written again.
            return derivatives.without_a_gradient(
                self._name, named[self.output], self._tensors(args)
            )

        self._define(self._name, schema, composite, None)

    def _tensors(self, args: Sequence[Any]) -> dict[str, Tensor]:
        return dict(pair for each in self._named(args).items() for pair in named_tensors(*each))

    def _caller(self, args: Sequence[Any]) -> str:
        return self.caller(SimpleNamespace(**self._named(args))) if self.caller else self._name

    def _record(self, overload: Any, *args: Any) -> Any:
        def run() -> Any:
            # Autograd turns this off, and the core needs it to refuse an output that is in a graph.
            with torch._C._AutoDispatchBelowAutograd(), torch.set_grad_enabled(is_enabled):
                return overload(*args)

        is_enabled = torch.is_grad_enabled()
        args = tuple(self._completed(args)) if self._sparse_lists else args
        # Torch's own test passes over a list that holds a None.
        listed = (each for index in self._sparse_lists for each in args[index])
        if not _any_requires_grad(*args, *listed) and not derivatives.is_differentiated():
            with torch._C._AutoDispatchBelowAutograd():
                return overload(*args)
        tensors, named, name = self._tensors(args), self._named(args), self._caller(args)
        if self.recomputed:
            return derivatives.recomputing(name, run, tensors, self.recomputed, named)
        if overload._schema.returns:
            return derivatives.recorded(name, run, tensors, self.gradients, named)
        derivatives.refuse_tangents(name, tensors)
        run()
        if is_enabled and not self.output:
            warnings.warn(
                f"{name} has no gradient, and autograd cannot see its output", stacklevel=1
            )
        return None

    def _run_fake(self, fake: Rule, args: Sequence[Any]) -> Any:
        # One meta tensor sends a whole call here, which would hide the mistake.
        devices = {label: tensor.device for label, tensor in self._tensors(args).items()}
        first = next(iter(devices))
        for label, device in devices.items():
            if device != devices[first]:
                raise ValueError(
                    f"{self._name}: {label} is on {device}, but {first} is on {devices[first]}"
                )
        try:
            return fake(SimpleNamespace(**self._named(args)))
        except (IndexError, ValueError, ZeroDivisionError) as error:
            raise ValueError(
                f"{self._name}: these arguments give the result no shape ({error}); "
                "a call on real tensors names the one at fault"
            ) from error

    def _refuse_nested(self, *args: Any) -> None:
        """Torch's own error lists every dispatch key, and names no argument."""
        for label, tensor in self._tensors(args).items():
            require_dense(self._caller(args), label, tensor)

    def _function(self, declared: Kernel, kernel: Kernel) -> Kernel:
        overload, checks, tensors = getattr(ops, self._public(self._name)).default, [], []
        for each in overload._schema.arguments:
            kind = str(each.type)
            if each.name in self.buffers and kind.startswith("List"):
                checks.append(f"eager.are_plain_buffers({each.name})")
            elif each.name in self.buffers:
                checks.append(f"type({each.name}) in eager.PLAIN_TYPES")
                learns = f"{each.name} is not None and {each.name}.requires_grad"
                checks.append(f"not ({learns} and torch.is_grad_enabled())")
            elif kind in ("Tensor", "Optional[Tensor]"):
                tensors.append(each.name)
            elif "Tensor" in kind or "Device" in kind:  # Only the dispatcher converts these.
                checks.append(f"{each.name} is None" if "Optional" in kind else "False")
        checks.insert(0, "False" if self.output else f"eager.are_unobserved({', '.join(tensors)})")
        source = _CALLER.format(
            name=self._name,
            arguments=", ".join(self._parameters),
            first=next(iter(self._parameters)),
            is_direct=" and ".join(checks),
        )
        scope: dict[str, Any] = {}
        exec(compile(source, f"<genai_ops.{self._name}>", "exec"), globals(), scope)
        function = scope["close_over"](kernel, overload)
        function.__defaults__ = declared.__defaults__
        return functools.update_wrapper(function, declared)
