"""Finds the choice that beats a back end's default on a case, if any does."""

import math
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from genai_ops.bench import stats
from genai_ops.bench.case import NotMeasured, Work
from genai_ops.bench.runner import Settings
from genai_ops.bench.session import OURS

SMALLEST_GAIN, RISK = 0.02, 0.05
# How the names of the choices start, by the first word of a problem's name. A GEMM has the rest.
_KINDS = {
    "pooled": ("pooled_", "prefetch"),
    "no_bag": ("no_bag_", "prefetch"),
    "pointwise": ("shape_",),
    "moe": ("moe_",),
}


@dataclass
class Outcome:
    problem: str
    default_seconds: float
    best: str
    gain: float
    """The default's time over the best candidate's, in the processes that confirm it."""
    least_gain: float
    """The low end of its interval."""
    rejected: dict[str, str]

    @property
    def winner(self) -> str | None:
        return self.best if self.least_gain > 1 + SMALLEST_GAIN else None


def candidates_for(problem: str, choices: list[str]) -> list[str]:
    kind = problem.partition(" ")[0]
    if kind != "gemm":
        return [choice for choice in choices if choice.startswith(_KINDS.get(kind, ()))]
    return [choice for choice in choices if not choice.startswith(sum(_KINDS.values(), ()))]


def tune(session: Any, work: Work, settings: Settings, choices: list[str]) -> Outcome:
    """The fastest of many may only have been lucky, so fresh processes then time it again."""

    def prepare(candidates: list[str]) -> dict[str, Any]:
        return session.prepare(settings.backend, asdict(work), [], False, candidates)

    session.renew()
    problem = prepare([])["problem"]
    if not (candidates := candidates_for(problem, choices)):
        raise NotMeasured("this back end has only one kernel for it")
    rejected = prepare(candidates)["absent"]
    times = session.race(settings.seconds)
    default = times.pop(OURS)
    if not times:
        raise NotMeasured(f"no candidate runs: {next(iter(rejected.values()))}")
    best, gains = min(times, key=times.__getitem__), []
    if default / times[best] <= 1 + SMALLEST_GAIN:
        return Outcome(problem, default, best, default / times[best], 0, rejected)
    for _ in range(settings.processes):
        session.renew()
        if failure := prepare([best])["absent"]:
            return Outcome(problem, default, best, 0, 0, rejected | failure)
        times = session.race(settings.seconds / settings.processes)
        gains.append(math.log(times[OURS] / times[best]))
    least = fmean(gains) - stats.half_width([stats.of_mean(gains)], RISK)
    return Outcome(problem, default, best, math.exp(fmean(gains)), math.exp(least), rejected)
