"""Move CK's or CUTLASS's pin, if that proves safe. Exit 0: it does; 1: it fails; 2: bad input."""

import argparse
import importlib
import sys
from pathlib import Path

from genai_ops.cli.output import complain


def _exclusion(text: str) -> tuple[str, str]:
    pattern, _, reason = map(str.strip, text.partition("="))
    if not pattern or not reason or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=REASON, on one line")
    return pattern, reason


def configure(parser: argparse.ArgumentParser) -> None:
    libraries = parser.add_subparsers(dest="library", required=True)
    for name in ("ck", "cutlass"):
        _configure(libraries.add_parser(name, description=__doc__))


def _configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("revision", nargs="?", metavar="REV", help="a commit, a branch or a tag")
    add("--url", help="the repository that has it (default: the pinned one)")
    add("--source", type=Path, metavar="DIR", help="a tree on this machine, in place of REV")
    add("--dry-run", action="store_true", help="report, and change nothing")
    add(
        "--exclude",
        type=_exclusion,
        action="append",
        default=[],
        metavar="PATTERN=REASON",
        help="instances that may fail to build, as in 'gfx950/*=no gfx950 yet'",
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a quick dry run, on these instances alone and without the contract suite",
    )
    add("--work", type=Path, metavar="DIR", help="for the scratch copies (default: in ~/.cache)")
    add("--out", type=Path, metavar="DIR", help="for report.md and report.json (default: --work)")
    parser.set_defaults(run=run, refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    if (args.revision is None) == (args.source is None):
        args.refuse("give either REV or --source")
    # The steps are the checkout's own, since they must match its build.
    folders = (Path.cwd(), *Path.cwd().parents)
    root = next((each for each in folders if (each / "tools/bump/command.py").is_file()), None)
    if root is None:
        complain("run `genai-ops bump` in a checkout of genai-ops")
        return 2
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True
    try:
        command = importlib.import_module("tools.bump.command")
    except ModuleNotFoundError as error:
        complain(f"{error}; run `make setup`, and then .venv/bin/genai-ops")
        return 2
    return command.run(args, root)
