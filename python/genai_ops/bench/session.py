"""One process's share of a run. Arguments and results are plain JSON, to cross between two."""

import gc
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import torch

import genai_ops
from genai_ops.bench import machine, roofline, timing
from genai_ops.bench.case import LINEAR, Case, NotMeasured, Run, Shape, Work
from genai_ops.bench.cases import CASES
from genai_ops.bench.devices import Device, Timer, device_for
from genai_ops.bench.peers import ON_REQUEST
from genai_ops.runtime.backends import LIBRARIES, use_kernel
from genai_ops.runtime.libraries import build_record

Names = list[str] | None
OURS = "ours"
DEFAULT = "default"
"""No back end has a choice of this name, so asking for it sets the tuning cache aside."""
_PACKAGES = (
    "genai-ops",
    "torch",
    "fbgemm-gpu-cpu",
    "fbgemm-gpu",
    "zentorch",
    "openvino",
    "llama-cpp-python",
    "mslk",
    "amd-aiter",
)
_ONLY_BOOKKEEPING = re.compile(
    r"aten::(_?(empty|as_strided|view|reshape|unsafe_view|resolve|resize|local_scalar).*"
    r"|t|numpy_T|mT|transpose|permute|expand|select|slice|narrow|split.*|(un)?squeeze|item|to|detach|alias|contiguous|result_type)"
)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _what_runs(run: Run) -> list[str]:
    """The torch ops inside a call. A peer that falls back to something else shows here."""
    stderr = os.dup(2)  # The profiler logs its start and its stop there.
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        with torch.autograd.profiler.profile() as profile:
            run()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    names = dict.fromkeys(event.name for event in profile.function_events)
    return [name for name in names if "::" in name and not _ONLY_BOOKKEEPING.fullmatch(name)]


def _glance(timer: Timer) -> float:
    return first if (first := timer()) > 0.1 else min(first, timer())


def _choosing(choice: str, run: Run) -> Any:
    with use_kernel(choice):
        return run()


def _on_one_thread(run: Run) -> Any:
    with machine.using_threads(1):
        return run()


class Session:
    def __init__(self) -> None:
        self.timers: dict[str, Timer] = {}
        self.turns: dict[str, list[float]] = {}
        self.threads, self.cores = 1, sorted(os.sched_getaffinity(0))

    def describe(self, backend: str) -> dict[str, Any]:
        versions = {}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        pins = {
            name: f"{record['pin']}, headers {record['headers_sha256']}"
            for name, record in build_record().items()
            if "pin" in record
        }
        about = {"backend": backend} | device_for(backend).description()
        loaded: Any = LIBRARIES[backend].loaded
        return {"machine": about, "versions": versions, "pins": pins, "tuned": loaded.tuned}

    def roofline(self, backend: str, threads: int) -> dict[str, float]:
        with machine.using_threads(threads), torch.inference_mode():
            return roofline.measure(device_for(backend))

    def prepare(
        self,
        backend: str,
        work: dict[str, Any],
        peers: Names,
        is_first: bool = False,
        choices: Names = None,
    ) -> dict[str, Any]:
        """Builds and checks ours, and the peers whose names start with any of `peers`, or else all.

        The first time, it also finds out what each peer runs, and sets aside those that lag far
        behind. With `choices`, ours ignores the tuning cache, and each choice is a contender too.
        """
        self.timers = {}
        gc.collect()
        asked, device = replace(Work(**work), shape=Shape(*work["shape"])), device_for(backend)
        self.threads = asked.threads
        with (
            machine.using_threads(asked.threads),
            torch.inference_mode(),
            genai_ops.use_backend(backend),
        ):
            try:
                return self._prepare(asked, device, peers, is_first, choices)
            except (torch.OutOfMemoryError, MemoryError) as error:
                raise NotMeasured(f"it ran out of memory: {first_line(error)}") from None

    def _prepare(
        self, work: Work, device: Device, peers: Names, is_first: bool, choices: Names
    ) -> dict[str, Any]:
        def build() -> Case:
            torch.manual_seed(0)
            return CASES[work.op](work, device)

        case, loaded = build(), LIBRARIES[device.backend].on(device.torch)
        assert not isinstance(loaded, str)
        found: dict[str, Any] = {"contenders": {}, "absent": {}}

        def enter(name: str, run: Run) -> None:
            result = run()
            error = None if name in case.unchecked else case.error(result)
            if error is not None and not error <= case.tolerance:
                raise NotMeasured(
                    f"its result is wrong: the error is {error:.2g}, over {case.tolerance:g}"
                )
            found["contenders"][name] = {"error": error}
            copies = device.copies(case.cold_bytes)
            clock = Device(device.backend) if case.times_the_host else device
            self.timers[name] = run if case.unit == "B" else clock.timer(run, copies)

        loaded.notes_problems = True
        try:
            enter(OURS, case.ours if choices is None else partial(_choosing, DEFAULT, case.ours))
        finally:
            loaded.notes_problems = False
        problem = loaded.last_problem
        # A contender's first call is the one that is checked, so each choice has a case of its own.
        builders = {
            choice: lambda choice=choice: partial(_choosing, choice, build().ours)
            for choice in choices or []
        }
        others = self._peers(case, work, device, peers, found["absent"])
        for name, make in (builders | others).items():
            try:
                run = make()
                enter(name, run)
                if is_first and name not in builders and case.unit == "s":
                    found["contenders"][name]["ran"] = _what_runs(run)
                    self._set_laggards_aside(found["contenders"], name, work)
            except Exception as error:  # Another library may fail in any way.
                found["absent"][name] = first_line(error)
                found["contenders"].pop(name, None)
                self.timers.pop(name, None)
        if is_first and case.linear and LINEAR not in found["contenders"]:
            try:
                (run := case.linear())()
                timer = device.timer(run, device.copies(2 * case.cold_bytes))
                found["linear_seconds"] = _glance(timer)
            except RuntimeError as error:
                found["absent"].setdefault(LINEAR, first_line(error))
        is_warm = case.is_warm or device.stays_warm(case.cold_bytes)
        facts = {"flops": case.flops, "bytes": case.moved_bytes, "arithmetic": case.arithmetic}
        return found | facts | {"is_warm": is_warm, "unit": case.unit, "problem": problem}

    def _peers(
        self, case: Case, work: Work, device: Device, wanted: Names, absent: dict[str, str]
    ) -> dict[str, Callable[[], Run]]:
        peers = case.peers
        if work.against == "memory":
            peers = roofline.readers(device, case.moved_bytes)
        elif work.against == "one thread":
            peers = {"one thread": lambda: partial(_on_one_thread, case.ours)}
        case.unchecked |= peers.keys() - case.peers.keys()
        if wanted is None:
            absent |= {name: reason for name, reason in ON_REQUEST.items() if name in peers}
            # On a GPU the others take no time, and show how FP8 and BF16 compare.
            start = work.against if device.backend == "cpu" else ""
            wanted = [name for name in peers if name not in absent and name.startswith(start)]
        starts = tuple(each.lower() for each in wanted)
        return {name: make for name, make in peers.items() if name.lower().startswith(starts)}

    def _set_laggards_aside(self, contenders: dict[str, Any], newest: str, work: Work) -> None:
        """Those that take over twice as long as the fastest peer keep their one figure."""
        contenders[newest]["glance"] = _glance(self.timers[newest])
        glances = {
            name: each["glance"]
            for name, each in contenders.items()
            if "glance" in each and name.startswith(work.against)
        }
        for name, seconds in glances.items():
            if seconds > 2 * min(glances.values()):
                self.timers.pop(name, None)

    def race(self, seconds: float) -> dict[str, float]:
        self.turns = {name: [] for name in self.timers}

        def turn(name: str) -> float:
            self.turns[name].append(self.timers[name]())
            return self.turns[name][-1]

        with machine.using_threads(self.threads), torch.inference_mode():
            return timing.race({name: partial(turn, name) for name in self.timers}, seconds)

    def spreads(self) -> dict[str, float]:
        """Of the last race."""
        return timing.spreads(self.turns)

    def keep_to_cores(self, count: int) -> None:
        """Cores differ in speed from moment to moment, so builds that take turns get the same."""
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError):
                os.sched_setaffinity(int(thread), self.cores[:count])

    def turn(self) -> float:
        """Of ours, for a race that another process conducts."""
        with machine.using_threads(self.threads), torch.inference_mode():
            return self.timers[OURS]()
