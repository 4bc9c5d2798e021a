"""Quantize a model, and write it as compressed-tensors."""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

from genai_ops.bench import language_model, text
from genai_ops.bench.figures import printable
from genai_ops.checkpoints import load_model, skeleton
from genai_ops.checkpoints.quantize import quantize_checkpoint
from genai_ops.cli.output import Steps, complain, progress
from genai_ops.nn import ALL_RECIPES, QuantizedLinear
from genai_ops.nn.calibration import check_calibration, input_moments, input_scales
from genai_ops.nn.convert import in_units
from genai_ops.runtime.extras import require_transformers
from genai_ops.weights.recipes import FORMATS

_TOKENS = 16384


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    add("out", metavar="OUT", type=Path, help="a folder that is new or empty")
    add("--recipe", choices=ALL_RECIPES, default="rowwise")
    add(
        "--skip",
        default="lm_head",
        metavar="NAME,...",
        help="layers that stay as they are (default: lm_head)",
    )
    add(
        "--calibration",
        type=Path,
        metavar="TEXT_FILE",
        help=f"fit 4-bit and MX weights to the first {_TOKENS:,} tokens of this text; "
        "with another recipe, give each layer a fixed input scale from them",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require_transformers("quantize")
    skip = [name.strip() for name in args.skip.split(",") if name.strip()]
    try:
        calibrate = None
        if args.calibration:
            check_calibration("quantize", args.recipe, [])
            calibrate = partial(_calibrate, args, skip, text.read_text(args.calibration))
        with progress("Quantizing") as update:
            report = quantize_checkpoint(args.model, args.out, args.recipe, skip, update, calibrate)
    except ValueError as error:
        complain(str(error))
        return 2
    size = in_units(report.weight_bytes)
    print(f"Quantized {report.layers} layers. Wrote {size} of weights to {args.out}")
    for reason, count in Counter(report.skipped.values()).items():
        first = next(name for name, each in report.skipped.items() if each == reason)
        others = f" and {count - 1} more" * (count > 1)
        print(printable(f"Left float: {first}{others}, since {reason}"))
    if names := ", ".join(sorted(set(report.left_out))):
        print(printable(f"Left out, as other copies of the float weights: {names}"))
    return 0


def _calibrate(
    args: argparse.Namespace, skip: list[str], words: str, folder: Path
) -> dict[str, Tensor]:
    tokenizer, config = language_model.load_tokenizer(args.model), skeleton.read_config(folder)[1]
    if not (windows := text.windows(tokenizer, config, words, _TOKENS)):
        raise ValueError(f"{args.calibration}: the text makes no token")
    keys = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]

    def batches() -> Iterator[dict[str, Tensor]]:
        with Steps("Calibrating", len(windows)) as steps:
            for window in windows:
                yield dict.fromkeys(keys, window)
                steps.advance()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "load_model: ")  # Converting repeats these.
        model = load_model(folder, recipe=args.recipe, skip=skip, ignore="*")
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"--calibration is text, but {args.model} takes {model.main_input_name}; "
            "call quantize_model with calibration= instead"
        )
    layers = [name for name, each in model.named_modules() if isinstance(each, QuantizedLinear)]
    if FORMATS[args.recipe].is_mixed:
        return input_moments("quantize", model, layers, batches())
    return input_scales("quantize", model, layers, args.recipe, batches())
