"""Runs a case, and gives a row of the table."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from genai_ops.bench import machine
from genai_ops.bench.case import Case, NotMeasured, Shape, require_memory
from genai_ops.bench.timing import Run, fits_in_cache, front_runners, race


@dataclass
class Row:
    work: str
    threads: int
    ours: float
    peer: float
    peer_name: str
    unit: str = "s"
    """Of `ours` and `peer`: "s" or "B". Less is better."""
    target: float | None = None
    """The least ratio that the project accepts."""

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


def _usable_peers(case: Case) -> dict[str, Run]:
    peers = {}
    for name, build in case.peers.items():
        try:
            run = build()
            run()
        except (RuntimeError, AttributeError) as error:
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"the peer {name} is left out: {reason}", stacklevel=1)
        else:
            peers[name] = run
    if not peers:
        raise NotMeasured("no peer runs here")
    return peers


def measure(
    name: str, make: Callable[[Shape], Case], shape: Shape, threads: int, seconds: float
) -> Row:
    """Our time against that of the fastest peer."""
    require_memory(shape)
    with machine.using_threads(threads), torch.inference_mode():
        case = make(shape)
        case.ours()
        times = race({"ours": case.ours, **front_runners(_usable_peers(case))}, seconds)
    ours = times.pop("ours")
    fastest = min(times, key=times.__getitem__)
    warm = " (warm)" if fits_in_cache(case.cold_bytes) else ""
    return Row(f"{name} {shape}{warm}", threads, ours, times[fastest], fastest)
