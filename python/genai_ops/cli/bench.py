"""Time an op against the fastest way to do the same in torch."""

import argparse
import math
import re
import warnings
from collections.abc import Iterable
from functools import partial

import torch

from genai_ops.bench import machine, targets
from genai_ops.bench.case import NotMeasured, Shape
from genai_ops.bench.cases import CASES
from genai_ops.bench.measure import Row, measure
from genai_ops.cli.output import Steps, complain, cpu_is_usable, new_table, show

DEFAULT_SHAPES = [Shape(m, 4096, 4096) for m in (1, 4, 16, 64, 512)]


def _shapes(text: str) -> list[Shape]:
    shapes = []
    for part in text.split(","):
        match = re.fullmatch(
            r"\s*" + r"\s*[xX×]\s*".join([r"([1-9][0-9]{0,11})"] * 3) + r"\s*", part
        )
        if not match:
            raise argparse.ArgumentTypeError(
                f"{part!r} is not MxNxK with sizes from 1, as in 16x4096x4096"
            )
        shapes.append(Shape(*map(int, match.groups())))
    return shapes


def _thread_counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[1-9][0-9]{0,2}", part) for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of counts from 1 to 999, as in 1,2"
        )
    return [int(part) for part in parts]


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--op",
        choices=CASES,
        metavar="OP",
        help="one of %(choices)s (default: Fp8Linear). Quantizers work on [M, K]",
    )
    add("--shapes", type=_shapes, metavar="MxNxK,...", help="default: N = K = 4096, M = 1 to 512")
    add("--threads", type=_thread_counts, metavar="T,...", help="default: torch's thread count")
    add("--seconds", type=_seconds, default=1.0, help="least time to spend on a row (default: 1)")
    add("--targets", action="store_true", help="measure every speed target of the project")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.targets and (args.op or args.shapes):
        complain("--targets has its own ops and shapes, so it takes neither --op nor --shapes")
        return 2
    if not cpu_is_usable():
        return 2
    if args.targets:
        return print_table(targets.jobs(args.threads or [1, 2], args.seconds))
    op, shapes = args.op or "Fp8Linear", args.shapes or DEFAULT_SHAPES
    return print_table(op_jobs(op, shapes, args.threads or [torch.get_num_threads()], args.seconds))


def op_jobs(
    op: str, shapes: list[Shape], thread_counts: list[int], seconds: float
) -> list[targets.Job]:
    return [
        partial(measure, op, CASES[op], shape, threads, seconds)
        for threads in thread_counts
        for shape in shapes
    ]


def print_table(jobs: Iterable[targets.Job]) -> int:
    """Returns the exit status: 1 if a row could not be measured."""
    pending, rows, skipped = list(jobs), [], []
    try:
        with warnings.catch_warnings(record=True) as notes, Steps("Timing", len(pending)) as steps:
            for job in pending:
                try:
                    rows.append(job())
                except NotMeasured as error:
                    skipped.append(f"skipped: {error}")
                steps.advance()
    finally:  # An interrupted run still shows what it measured.
        _print_rows(rows)
    for message in dict.fromkeys([*(str(note.message) for note in notes), *skipped]):
        complain(message)
    return 1 if skipped else 0


def _amount(value: float, unit: str) -> str:
    if unit == "B":
        return f"{value / 2**20:.0f} MiB"
    return f"{value * 1e6:.1f} µs" if value < 1e-3 else f"{value * 1e3:.2f} ms"


def _print_rows(rows: list[Row]) -> None:
    numeric = ("threads", "ours", "peer", "ratio")
    has_targets = any(row.target for row in rows)
    table = new_table("work", *numeric, "fastest peer", *["target"] * has_targets, numeric=numeric)
    for row in rows:
        amounts = (_amount(row.ours, row.unit), _amount(row.peer, row.unit))
        cells = [row.work, str(row.threads), *amounts, f"{row.ratio:.2f}×", row.peer_name]
        if row.target:
            cells.append(f"{row.target}×" + ("" if row.ratio >= row.target else " MISSED"))
        table.add_row(*cells)
    if rows:
        show(machine.description())
        show(table)
