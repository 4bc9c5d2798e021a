"""What a bump found, as JSON and as Markdown for a pull request."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from tools.bump.exclusions import LackingOp
from tools.bump.headers import Change
from tools.bump.machine_code import Figures
from tools.bump.numerics import Difference
from tools.junit import Outcome

_MOST_ROWS = 40


@dataclass
class BuildError:
    targets: list[str]
    error: str
    cause: str


@dataclass
class Report:
    library: str
    old: dict[str, str]
    new: dict[str, str]
    only: list[str]
    problems: list[str] = field(default_factory=list)
    """Why the bump fails."""
    headers: list[Change] = field(default_factory=list)
    probes: dict[str, dict[str, bool]] = field(default_factory=dict)
    """By side, as `tests` and `machine_code` are."""
    tried: int = 0
    built: int = 0
    errors: list[BuildError] = field(default_factory=list)
    lacking: list[LackingOp] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    readded: list[str] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    tests: dict[str, Outcome] = field(default_factory=dict)
    bits: list[Difference] = field(default_factory=list)
    machine_code: dict[str, dict[str, Figures]] = field(default_factory=dict)
    benchmark: str | None = None

    def as_json(self) -> str:
        head = {"format": "genai-ops bump", "version": 1, "passed": not self.problems}
        return json.dumps(head | asdict(self), indent=1) + "\n"

    def as_markdown(self) -> str:
        parts = (_summary, _headers, _probes, _build, _numerics, _speed)
        return "\n\n".join(block for part in parts for block in part(self) if block) + "\n"


def code(text: object) -> str:
    """Whatever a tree, a compiler or a user says stays text, in a table's cell too."""
    plain = " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
    return "`" + re.sub(r"\\*\|", "¦", plain).replace("`", "'") + "`" if plain else ""


def _shortened(lines: Sequence[str]) -> str:
    more = f"\n\nThe JSON has {len(lines) - _MOST_ROWS} more." * (len(lines) > _MOST_ROWS)
    return "\n".join(lines[:_MOST_ROWS]) + more


def _table(heads: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|\n{_shortened(lines)}" if lines else ""


def _summary(report: Report) -> Iterator[str]:
    yield f"# {report.library} bump: {'FAILED' if report.problems else 'passed'}"
    yield _shortened([f"- {code(problem)}" for problem in report.problems])
    if any(each.differing for each in report.bits):
        yield "**The outputs are not the old ones, bit for bit.** See Numerics."
    if report.only:
        yield f"This is a reduced check, of {', '.join(map(code, report.only))} alone."
    keys = dict.fromkeys([*report.old, *report.new])
    rows = ((key, code(report.old.get(key, "")), code(report.new.get(key, ""))) for key in keys)
    yield _table(("", "old", "new"), rows)


def _headers(report: Report) -> Iterator[str]:
    yield "## Headers"
    yield f"Of those that we include, directly or not, {len(report.headers)} differ."
    largest = sorted(report.headers, key=lambda each: -each.lines_added - each.lines_removed)
    rows = ((code(c.header), c.kind, f"+{c.lines_added} -{c.lines_removed}") for c in largest)
    yield _table(("header", "", "lines"), rows)


def _probes(report: Report) -> Iterator[str]:
    if report.probes:
        yield "## API"
        sides, probes = report.probes.values(), report.probes["old"]
        rows = ((probe, *("yes" if side[probe] else "no" for side in sides)) for probe in probes)
        yield _table(("probe", *report.probes), rows)


def _build(report: Report) -> Iterator[str]:
    if not report.tried:
        return
    yield "## Build"
    yield f"{report.built} of {report.tried} instances compile."
    rows = []
    for each in report.errors:
        more = f" and {len(each.targets) - 1} more" * (len(each.targets) > 1)
        rows.append((code(each.targets[0]) + more, code(each.error), code(each.cause)))
    yield _table(("what failed", "first error", "probable cause"), rows)
    lacking = (
        (
            code(each.device_op),
            f"{code(each.family)} on {', '.join(each.architectures)}",
            each.ops,
            f"{code(each.fallback)}, which copies the weight on each call"
            if each.fallback
            else "none",
        )
        for each in report.lacking
    )
    yield _table(("this tree cannot provide", "family", "our ops", "fallback"), lacking)
    yield _table(("excluded", "reason"), (map(code, pair) for pair in report.excluded.items()))
    yield _table(("excluded before, and builds again",), ([code(name)] for name in report.readded))


def _numerics(report: Report) -> Iterator[str]:
    if not report.tests:
        return
    yield "## Numerics"
    suite = "Each instance's test" + " and the contract suite" * (not report.only)
    yield f"{suite} ran on {', '.join(map(code, report.backends))}."
    counts = ((side, each.count, len(each.failures)) for side, each in report.tests.items())
    yield _table(("pin", "tests", "failed"), counts)
    failures = (
        (side, code(name), code(text[:160]))
        for side, each in report.tests.items()
        for name, text in each.failures.items()
    )
    yield _table(("pin", "test", "message"), failures)
    outputs = sum(each.outputs for each in report.bits)
    differing = sum(each.differing for each in report.bits)
    if outputs:
        yield (
            f"On random operands, {differing:,} of {outputs:,} outputs ({differing / outputs:.2%}) "
            f"differ between the pins, over {len(report.bits)} instances."
        )
    if any(each.looks_like_rounding for each in report.bits):
        yield "**Many differ by exactly one step of bf16: the rounding mode has probably changed.**"
    rows = []
    for each in report.bits:
        if each.differing:
            share, nearer = each.differing / each.outputs, each.nearer_to_zero / each.differing
            rows.append((code(each.instance), f"{share:.2%}", each.largest_steps, f"{nearer:.0%}"))
    yield _table(("instance", "differ", "most steps apart", "now nearer to zero"), rows)


def _speed(report: Report) -> Iterator[str]:
    if not report.machine_code:
        return
    old, new = report.machine_code["old"], report.machine_code["new"]
    shared = [name for name in new if name in old]
    changed = [name for name in shared if old[name] != new[name]]
    yield "## Speed"
    yield (
        "This is a static check of the machine code, and no timing. It compares registers, spills, "
        + "LDS, occupancy, " * (report.library == "CK")
        + f"and the main loop's instructions. {len(changed)} of {len(shared)} instances differ."
    )
    rows = []
    for name in changed:
        figures = ((key, old[name][key], value) for key, value in new[name].items())
        changes = (f"{key} {before} → {after}" for key, before, after in figures if before != after)
        rows.append((code(name), "; ".join(changes)))
    yield _table(("instance", "changes"), rows)
    if report.benchmark is None:
        yield "There is no GPU here, so no benchmark ran."
    else:
        yield "The paired benchmark:"
        lines = report.benchmark.splitlines()
        yield "\n".join(f"    {line.rstrip()}" for line in lines if line.strip())
