"""What is timed: an op on cold data, and its peers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from genai_ops.bench import machine
from genai_ops.bench.timing import Run


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass
class Case:
    ours: Run
    peers: dict[str, Callable[[], Run]]
    """Builders, since a peer may turn out to be unavailable."""
    cold_bytes: int
    """The size of our rotated operand."""
    written_bytes: int = 0
    """The size of our results, where they count towards memory traffic."""


class NotMeasured(Exception):
    """A case cannot run on this machine."""


def require_memory(shape: Shape, weights: int = 1) -> None:
    # Five contenders rotate a copy or more of the weight, and the largest hold it in fp32.
    m, n, k = shape
    needed = (20 + 4 * weights) * n * k + 12 * m * (n + k) + 5 * machine.cold_bytes()
    if needed > machine.available_memory():
        raise NotMeasured(f"{shape} needs about {needed / 2**30:,.0f} GiB, more than is free")
