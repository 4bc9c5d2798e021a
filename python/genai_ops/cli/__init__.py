"""The `genai-ops` command."""

import argparse
from collections.abc import Sequence

import genai_ops
from genai_ops.cli import bench, demo, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="genai-ops", description=genai_ops.__doc__)
    parser.add_argument("--version", action="version", version=genai_ops.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("info", info), ("bench", bench), ("demo", demo)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
