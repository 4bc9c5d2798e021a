"""Tells what a call would launch, on any architecture that was built, and runs nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from genai_ops.explaining import calls
from genai_ops.explaining.targets import backend_to_explain
from genai_ops.ops.registry import DECLARED
from genai_ops.runtime import core

LONGEST_SIDE, LARGEST_OPERAND, MOST_GROUPS = 2**26, 2**38, 4096


class Step(NamedTuple):
    kernel: str
    tile: tuple[int, int, int]
    blocks: int
    k_slices: int


@dataclass(frozen=True)
class Explanation:
    kernel: str
    """The one that does most of the work."""
    tile: tuple[int, int, int] | None
    """The M, N and K of a GEMM's tile."""
    split_k: int
    blocks: int
    """The kernel's blocks, or a CPU GEMM's tasks. A persistent kernel's units share them out."""
    launches: int
    copies: int
    """The launches that only bring an operand or a result into another form."""
    steps: tuple[str, ...]
    """Every launch, in order."""
    warnings: tuple[str, ...]
    """Those that the real call would give."""


class _Listener(TorchDispatchMode):
    """Asks the back end about each of our kernels that a call on meta tensors reaches."""

    def __init__(self, backend: Any, arch: str, units: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.target = backend, arch, units
        self.steps: list[Step] = []
        self.warnings: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "genai_ops":
            name = DECLARED[func._opname].__name__
            defaults = (each.default_value for each in func._schema.arguments[len(args) :])
            steps, warnings = getattr(core.explained, name)(*self.target, *args, *defaults)
            self.steps += map(Step._make, steps)
            self.warnings += warnings
        return func(*args, **kwargs or {})


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"explain: {name} is {value!r}, but must be an integer")
    if not 1 <= index(value) <= most:
        raise ValueError(f"explain: {name} is {value}, but must be from 1 to {most}")
    return index(value)


def explain(
    op: str | Callable[..., Any],
    shape: Sequence[int],
    arch: str = "cpu",
    *,
    groups: int = 8,
    units: int | None = None,
    **arguments: Any,
) -> Explanation:
    """What `op` would launch for (M, N, K). It needs no GPU, and no memory for the operands.

    Args:
        op: An op or its name; a layer, as in "Fp8Linear-groupwise" or "fused_moe-int4"; or "tbe".
        shape: A quantizer works on [M, K]. A lookup has M bags, and a table of N rows of K.
            `fused_moe` has M tokens of width K, and `groups` experts whose inner size is N.
        arch: "cpu", an instruction set such as "amx", or a GPU such as "gfx942" or "sm_90a".
        groups: Of a grouped op, whose M counts the rows of all; or of a batch, with M rows each.
        units: The GPU's compute units or multiprocessors, if not the usual count.
        arguments: Any of the op's own, such as `bias` or `split_k`, in place of the usual ones.
            A 4-bit layer takes `activations`, and `fused_moe` takes `top_k`.
    """
    name = getattr(op, "__name__", op)
    if not isinstance(name, str) or name not in calls.names():
        raise ValueError(f"explain: op is {name!r}, but must be one of {', '.join(calls.names())}")
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ValueError(f"explain: shape is {shape!r}, but must be (M, N, K)")
    m, n, k = (_count(*each, LONGEST_SIDE) for each in zip("MNK", shape, strict=True))
    if max(m * n, m * k, n * k) > LARGEST_OPERAND:
        raise ValueError(f"explain: shape is {(m, n, k)}, but a matrix may have 2^38 elements")
    groups = _count("groups", groups, MOST_GROUPS)
    backend = backend_to_explain(arch)
    listener = _Listener(backend, arch, 0 if units is None else _count("units", units, 2**20))
    function, usual = calls.usual_call(name, calls.Sizes(m, n, k, groups), backend)
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("meta"), arguments)
    with listener:
        function(**usual | arguments)

    return _summary(listener.steps, listener.warnings)


def _summary(steps: list[Step], warnings: list[str]) -> Explanation:
    main = max(reversed(steps), key=lambda step: (any(step.tile), step.blocks))
    own = [step for step in steps if step.kernel == main.kernel]
    return Explanation(
        kernel=main.kernel,
        tile=main.tile if any(main.tile) else None,
        split_k=max(main.k_slices, 1),
        blocks=sum(step.blocks for step in own),
        launches=len(steps),
        copies=sum(step.kernel.startswith("copy") for step in steps),
        steps=tuple(step.kernel for step in steps),
        warnings=tuple(warnings),
    )
