"""The options that say what to time, which `bench`, `compare --paired` and `tune` share."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch

from genai_ops.bench import shapes
from genai_ops.bench.case import Work
from genai_ops.bench.cases import CASES, GROUPED, MOE, SPARSE, default_shapes
from genai_ops.bench.runner import Settings
from genai_ops.bench.shapes import Entry, MoeEntry
from genai_ops.runtime.backends import LIBRARIES


def counts_up_to(most: int) -> Callable[[str], list[int]]:
    def counts(text: str) -> list[int]:
        parts = [part.strip() for part in text.split(",")]
        if not all(re.fullmatch("[1-9][0-9]{0,11}", part) and int(part) <= most for part in parts):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a list of counts from 1 to {most}, as in 1,2"
            )
        return list(dict.fromkeys(map(int, parts)))

    return counts


def _count(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,4}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to 99999")
    return int(text)


def _processes(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to 99")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def names_from(choices: list[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        parts = [part.strip() for part in text.split(",")]
        if unknown := [part for part in parts if part not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(choices)}")
        return list(dict.fromkeys(parts))

    return names


def configure_shapes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shapes",
        metavar="FILE|PRESET|MxNxK,...",
        help=f"presets: {', '.join(shapes.PRESETS)}. Quantizers work on [M, K]. "
        "A lookup has a batch of M, on tables of N rows of K; "
        "for bucketize K counts the buckets. fused_moe has M tokens of width K, "
        "and an inner size of N (default: a few for the op)",
    )
    add(
        "--tokens",
        type=counts_up_to(2**31),
        default=[1, 16, 128, 1024],
        metavar="M,...",
        help="M for a model's layers (default: 1,16,128,1024)",
    )
    add("--experts", type=_count, metavar="E", help="for fused_moe, in place of the shapes' own")
    add("--top-k", type=_count, metavar="K", help="the same, of the experts that a token takes")
    parser.set_defaults(refuse=parser.error, shape_files=[])


def configure(parser: argparse.ArgumentParser, processes: int, seconds: float) -> None:
    add = parser.add_argument
    add(
        "--op",
        type=names_from(list(CASES)),
        metavar="OP,...",
        help=f"from {', '.join(CASES)} (default: Fp8Linear)",
    )
    configure_shapes(parser)
    add(
        "--indices",
        type=names_from(["uniform", "zipf"]),
        default=["uniform"],
        metavar="uniform,zipf",
        help="for lookups and bucketize (default: uniform)",
    )
    add("--threads", type=counts_up_to(999), metavar="T,...", help="default: torch's thread count")
    add("--backend", choices=LIBRARIES, help="default: a GPU's if there is one, or else cpu")
    add(
        "--processes",
        type=_processes,
        help=f"how many take each case, one after another (default: {processes})",
    )
    add(
        "--seconds",
        type=_seconds,
        default=seconds,
        help="most time to spend timing a case (default: %(default)s)",
    )
    parser.set_defaults(default_processes=processes)


def backend_of(args: argparse.Namespace) -> str:
    on_a_gpu = [
        name
        for name in ("ck", "cutlass")
        if torch.cuda.is_available() and not isinstance(LIBRARIES[name].loaded, str)
    ]
    return args.backend or [*on_a_gpu, "cpu"][0]


def settings_of(args: argparse.Namespace) -> Settings:
    return Settings(backend_of(args), args.processes or args.default_processes, args.seconds)


def _resolved(args: argparse.Namespace, of_experts: bool) -> list[Entry | MoeEntry]:
    known = vars(args).setdefault("entries", {})  # A pipe can be read only once.
    if of_experts not in known:
        try:
            known[of_experts] = shapes.resolve(
                args.shapes, args.tokens, args.shape_files, of_experts
            )
        except shapes.ShapeError as error:
            args.refuse(f"argument --shapes: {error}")
    return known[of_experts]


def _as_experts(args: argparse.Namespace, entry: Entry | MoeEntry) -> MoeEntry:
    own = entry if isinstance(entry, MoeEntry) else MoeEntry(*entry, top_k=0)
    return own._replace(groups=args.experts or own.groups, top_k=args.top_k or own.top_k)


def entries_of(args: argparse.Namespace, op: str) -> list[Entry | MoeEntry]:
    entries: list[Entry | MoeEntry] = [Entry("", shape) for shape in default_shapes(op)]
    entries = entries if args.shapes is None else _resolved(args, op in MOE)
    if op in MOE:
        return [_as_experts(args, each) for each in entries]
    if args.op and any(isinstance(each, MoeEntry) for each in entries):
        args.refuse(f"argument --shapes: it lists MoE layers, which only fused_moe takes, not {op}")
    return entries


def ops_of(args: argparse.Namespace) -> list[str]:
    lookups = {"tbe": "tbe-int8", "tbe-int4": "tbe-int4"}
    return args.op or [lookups.get((args.shapes or "").lower(), "Fp8Linear")]


def works_of(args: argparse.Namespace) -> list[Work]:
    """Each once, under its first label."""
    thread_counts = args.threads or [torch.get_num_threads() if backend_of(args) == "cpu" else 1]
    works: dict[tuple[str, int], Work] = {}
    for op in ops_of(args):
        draws = args.indices if op in SPARSE else [""]
        for entry, indices, threads in product(entries_of(args, op), draws, thread_counts):
            groups = entry.groups if op in GROUPED else 0
            work = Work(op, entry.shape, threads, groups, indices, label=entry.label)
            if isinstance(entry, MoeEntry):
                _, _, groups, top_k, has_gate, own_op = _as_experts(args, entry)
                work = replace(
                    work,
                    op=op if args.op else own_op,
                    groups=groups,
                    top_k=top_k,
                    has_gate=has_gate,
                )
            works.setdefault((work.name, threads), work)
    return list(works.values())
