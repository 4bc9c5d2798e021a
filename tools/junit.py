"""Reads what pytest's --junitxml wrote."""

import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from pathlib import Path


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
