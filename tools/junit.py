"""Reads pytest's results, from what --junitxml wrote or from the log of an unfinished run."""

import re
import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from pathlib import Path

_VERDICT = r"(PASSED|FAILED|ERROR)\b"


@dataclass(frozen=True)
class Outcome:
    count: int
    """Of the tests that were not skipped."""
    failures: dict[str, str]


def read(report: Path) -> Outcome:
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failures = {
        f"{case.get('classname')}.{case.get('name')}": "\n".join(
            [problem.get("message", ""), (problem.text or "")[-2000:]]
        )
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    }
    return Outcome(sum(case.find("skipped") is None for case in cases), failures)


def from_log(log: str) -> Outcome:
    """Of `pytest -v`. The verdict follows a test's name, or under xdist comes before it."""
    verdicts = dict(re.findall(rf"(?m)^([^\s\[]+::.+?) {_VERDICT}", log))
    verdicts |= {name: each for each, name in re.findall(rf"(?m)^\[gw.*\] {_VERDICT} (.*\S)", log)}
    failures = {name: each for name, each in verdicts.items() if each != "PASSED"}
    return Outcome(len(verdicts), failures)
