"""Times contenders against each other."""

from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

from genai_ops.bench.machine import cold_bytes

T = TypeVar("T")
Run = Callable[[], Any]

_MOST_COPIES = 2048
_TURN_SECONDS = 0.01
_FEWEST_ROUNDS = 7


def fits_in_cache(size: int) -> bool:
    """Whether a buffer is too small for `rotation` to push it out of the caches."""
    return size * _MOST_COPIES < cold_bytes()


def rotation(make: Callable[[], T], size: int) -> Iterator[T]:
    """Cycles through enough buffers of `size` bytes that each is cold when its turn comes."""
    count = 1 if fits_in_cache(size) else -(-cold_bytes() // size)
    return cycle([make() for _ in range(count)])


def _turn(run: Run) -> float:
    """The median time of the calls that fit in one turn."""
    times: list[float] = []
    end = perf_counter() + _TURN_SECONDS
    while not times or perf_counter() < end:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return median(times)


def race(contenders: Mapping[str, Run], seconds: float) -> dict[str, float]:
    """Median seconds for each call. Contenders take turns, so drift slows them all alike."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    end, rounds = perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or perf_counter() < end:
        for name, run in contenders.items():
            turns[name].append(_turn(run))
        rounds += 1
    return {name: median(times) for name, times in turns.items()}


def front_runners(contenders: Mapping[str, Run]) -> dict[str, Run]:
    """Warms every contender up, and drops those that take over twice as long as the fastest."""
    times = {name: min(_turn(run), _turn(run)) for name, run in contenders.items()}
    return {name: run for name, run in contenders.items() if times[name] <= 2 * min(times.values())}
