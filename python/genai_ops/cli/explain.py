"""Show the kernel, tile, blocks, launches and copies of a call, without a GPU."""

import argparse

from genai_ops.cli import case_options
from genai_ops.cli.output import complain, new_table, show
from genai_ops.explaining import calls, explain

_NUMBERS = ("split_k", "blocks", "launches", "copies")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--op",
        type=case_options.names_from(calls.names()),
        default=["Fp8Linear"],
        metavar="OP,...",
        help=f"from {', '.join(calls.names())} (default: Fp8Linear)",
    )
    case_options.configure_shapes(parser)
    add("--arch", default="cpu", help="cpu, an instruction set, or a GPU such as gfx942 or sm_90a")
    add("--units", type=int, help="the GPU's compute units, if not the usual count")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    table = new_table("op", "shape", "kernel", "tile", *_NUMBERS, numeric=_NUMBERS)
    warnings: dict[str, None] = {}
    for op in args.op:
        entries = case_options.entries_of(args, op)
        sizes = ((each.shape, each.groups, getattr(each, "top_k", 0)) for each in entries)
        for shape, groups, top_k in dict.fromkeys(sizes):
            options = {name: size for name, size in (("groups", groups), ("top_k", top_k)) if size}
            try:
                found = explain(op, shape, args.arch, units=args.units, **options)
            except (ValueError, RuntimeError) as error:
                complain(str(error))
                return 2
            tile = "x".join(map(str, found.tile or ()))
            numbers = (str(getattr(found, name)) for name in _NUMBERS)
            table.add_row(op, str(shape), found.kernel, tile, *numbers)
            warnings |= dict.fromkeys(found.warnings)
    show(table)
    for warning in warnings:
        complain(f"warning: {warning}")
    return 0
