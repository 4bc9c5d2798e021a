"""Confidence intervals for means."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, variance
from typing import NamedTuple

import mpmath


@cache
def t_quantile(tails: float, freedom: float) -> float:
    """The t that Student's distribution passes, on one side or the other, with that probability."""
    low, high = 1.0, 1e9
    while high - low > 1e-4 * high:
        t = math.sqrt(low * high)
        beyond = mpmath.fp.betainc(
            freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True
        )
        low, high = (t, high) if beyond > tails else (low, t)
    return high


class Part(NamedTuple):
    """One of the independent variances that add up to an estimate's."""

    variance: float
    freedom: float = math.inf
    """Infinite for one that is assumed, and not measured."""


def of_mean(values: Sequence[float]) -> Part:
    """One value says nothing of the spread."""
    count = len(values)
    return Part(variance(values) / count, count - 1) if count > 1 else Part(math.inf)


def half_width(parts: Sequence[Part], tails: float) -> float:
    total = sum(part.variance for part in parts)
    if total in (0, math.inf):
        return total
    # Welch and Satterthwaite's degrees of freedom.
    freedom = 1 / max(sum((part.variance / total) ** 2 / part.freedom for part in parts), 1 / 200)
    return t_quantile(tails, round(freedom, 1)) * math.sqrt(total)


def spread(logs: Sequence[float]) -> float:
    """Half of the 95% interval of a geometric mean, as a share of it."""
    return math.expm1(min(half_width([of_mean(logs)], 0.05), 10))


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(fmean(map(math.log, values)))
