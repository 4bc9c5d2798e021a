"""Quantize a model to FP8, and write it as compressed-tensors."""

import argparse
from pathlib import Path

from genai_ops.checkpoints import load_model
from genai_ops.checkpoints.files import COMPANIONS, folder_of
from genai_ops.checkpoints.save import save_with_files
from genai_ops.cli.output import complain, progress
from genai_ops.nn import RECIPES


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    add("out", metavar="OUT", type=Path, help="a folder that is new or empty")
    add("--recipe", choices=RECIPES, default="rowwise")
    add(
        "--skip",
        default="lm_head",
        metavar="NAME,...",
        help="layers that stay as they are (default: lm_head)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.out.exists() and any(args.out.iterdir()):
        complain(f"OUT is {args.out}, which is not empty")
        return 2
    folder = folder_of(args.model)
    skip = [name.strip() for name in args.skip.split(",") if name.strip()]
    try:
        with progress("Quantizing") as update:
            model = load_model(folder, recipe=args.recipe, skip=skip, progress=update)
    except ValueError as error:
        complain(str(error))
        return 2
    save_with_files(
        model,
        args.out,
        {path for each in COMPANIONS for path in folder.glob(each) if path.is_file()},
    )
    size = sum(path.stat().st_size for path in args.out.glob("*.safetensors"))
    print(f"Wrote {size / 2**20:,.0f} MiB of weights to {args.out}")
    return 0
