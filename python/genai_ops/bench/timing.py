"""Times contenders against each other."""

import math
from collections.abc import Mapping
from statistics import median, stdev
from time import perf_counter

from genai_ops.bench import stats
from genai_ops.bench.devices import Timer

_FEWEST_ROUNDS, _ROUNDS_TO_JUDGE, _TIGHT = 2, 8, 0.005


def _is_tight(turns: Mapping[str, list[float]]) -> bool:
    """Whether the standard error of each ratio to the first contender is under half a percent."""
    first, *others = turns.values()
    series = [[math.log(a / b) for a, b in zip(other, first, strict=True)] for other in others]
    return all(
        stdev(each) < _TIGHT * math.sqrt(len(each))
        for each in series or [list(map(math.log, first))]
    )


def spreads(turns: Mapping[str, list[float]]) -> dict[str, float]:
    """Half of a 95% interval, as a share: of the first's time, and of each other's ratio to it."""
    first = next(iter(turns.values()))
    return {
        name: stats.spread(
            [math.log(a if times is first else a / b) for a, b in zip(times, first, strict=True)]
        )
        for name, times in turns.items()
    }


def race(timers: Mapping[str, Timer], seconds: float) -> dict[str, float]:
    """Seconds for each call, from rounds that go on until they agree or the time is up.

    Contenders take turns, forwards and then backwards. Each is measured against the first within a
    round, so what slows a whole round cancels.
    """
    turns: dict[str, list[float]] = {name: [] for name in timers}
    end, rounds = perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or perf_counter() < end:
        for name in list(timers)[:: -1 if rounds % 2 else 1]:
            turns[name].append(timers[name]())
        rounds += 1
        if rounds % _ROUNDS_TO_JUDGE == 0 and _is_tight(turns):
            break
    first = next(iter(turns.values()))
    return {
        name: median(first) * median(a / b for a, b in zip(times, first, strict=True))
        for name, times in turns.items()
    }
