"""What is asked for, and what is then timed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Run = Callable[[], Any]
LINEAR = "F.linear bf16"
"""The peer whose time every GEMM shows, since it is what a model runs without us."""


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class Work:
    """One row of a run."""

    op: str
    shape: Shape
    threads: int
    groups: int = 0
    """Experts, or matrices of a batch. 0 leaves that to the op."""
    indices: str = ""
    """How the indices of a lookup are drawn: "uniform" or "zipf"."""
    against: str = ""
    """Only peers whose names start with this count as the baseline."""
    label: str = ""
    target: float | None = None
    """The least ratio that the project accepts."""
    series: str = ""
    series_target: float | None = None
    """The least geometric mean of the series' ratios."""
    top_k: int = 0
    """Of a mixture-of-experts layer, as is the next. 0 leaves it to the op."""
    has_gate: bool = True

    @property
    def name(self) -> str:
        """With `threads`, it tells the same work in another run."""
        extras = (
            f"{self.groups} groups" if self.groups else "",
            f"top {self.top_k}" if self.top_k else "",
            "" if self.has_gate else "no gate",
            self.indices,
            self.against and f"vs {self.against}",
        )
        return " ".join(filter(None, (self.op, str(self.shape), *extras)))


@dataclass
class Case:
    ours: Run
    peers: dict[str, Callable[[], Run]]
    """Builders, since a peer may turn out to be unavailable."""
    error: Callable[[Any], float]
    """Of a contender's first result, against the reference."""
    cold_bytes: int
    """What a call reads that is rotated, or else all that the calls choose from."""
    moved_bytes: int
    """The least that a call must read and write."""
    flops: float = 0
    arithmetic: str = "float"
    """Whose peak the roofline takes: "float", "fp8" or "int8"."""
    tolerance: float = 0.01
    is_warm: bool = False
    unit: str = "s"
    """With "B", a contender returns its own figure, and is not timed."""
    unchecked: set[str] = field(default_factory=set)
    """Peers that are only a yardstick, and give no result."""
    linear: Callable[[], Run] | None = None
    """The same product by `F.linear`, for when that is not among the peers that run."""
    times_the_host: bool = False
    """On a GPU, the time to make a call, and not that of its kernels."""


class NotMeasured(Exception):
    """A case or a peer cannot run on this machine."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """In the Euclidean norm. It is infinite for a NaN, or for another number of elements."""
    if actual.numel() != expected.numel():
        return torch.inf
    actual, expected = actual.double().flatten(), expected.double().flatten()
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-300)
    return float(error.nan_to_num(torch.inf, torch.inf))
