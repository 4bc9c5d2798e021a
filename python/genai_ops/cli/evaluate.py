"""Measure what quantizing costs a language model: perplexity, KL divergence and top-1 agreement."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

from genai_ops import quantize_model
from genai_ops.bench import language_model, quality, text
from genai_ops.bench.case import NotMeasured
from genai_ops.bench.figures import printable
from genai_ops.cli.output import Steps, complain, cpu_is_usable, new_table, show
from genai_ops.nn import ALL_RECIPES
from genai_ops.nn.convert import is_quantized, set_activations
from genai_ops.runtime.extras import require_transformers

_WORST_LAYERS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    add(
        "--against",
        metavar="MODEL",
        help="the float model to compare with (default: MODEL itself, if it is not quantized)",
    )
    add("--recipe", choices=ALL_RECIPES, help="for a float MODEL (default: rowwise)")
    add(
        "--activations",
        choices=("bf16", "int8"),
        help="what MODEL's 4-bit layers multiply by (default: bf16)",
    )
    add("--quantize-head", action="store_true", help="hold MODEL's head in INT8")
    add("--text", type=Path, metavar="FILE", help="(default: the Python language reference)")
    add("--tokens", type=int, default=4096, help="the most to score (default: %(default)s)")
    add("--device", default="cpu")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require_transformers("evaluate")
    if not cpu_is_usable():
        return 2
    try:
        _report(_measure(args))
    except ValueError as error:
        complain(str(error))
        return 2
    return 0


def _measure(args: argparse.Namespace) -> quality.Quality:
    if args.tokens < 2:
        raise ValueError(f"--tokens is {args.tokens}, but must be at least 2")
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device is {args.device!r}, which torch cannot use: {error}") from None
    words = text.read_text(args.text) if args.text else text.sample_text()
    tokenizer, model, reference = _models(args)
    windows = text.windows(tokenizer, model.config, words, args.tokens)
    if not (windows := [each for each in windows if each.numel() > 1]):
        raise NotMeasured(f"{args.text or args.model}: the text makes fewer than 2 tokens")
    with Steps("Scoring", len(windows)) as steps:
        return quality.measure(model, reference, windows, steps.advance)


def _models(args: argparse.Namespace) -> tuple[Any, Any, Any]:
    options = {"dtype": getattr(torch, args.dtype), "device": args.device}
    tokenizer, model = language_model.load_as_stored(args.model, **options)
    if is_quantized(model) and args.recipe:
        raise ValueError(f"--recipe is for a float model, but {args.model} is quantized already")
    against = args.against or (None if is_quantized(model) else args.model)
    if not is_quantized(model) and (args.recipe or not args.against):
        quantize_model(model, args.recipe or "rowwise")
    if args.activations:
        set_activations(args.model, model, args.activations)
    if args.quantize_head:
        language_model.quantize_head(model)
    if against is None:
        return tokenizer, model, None
    theirs, reference = language_model.load_as_stored(against, **options)
    if is_quantized(reference):
        raise ValueError(f"--against must be a float model, but {against} is quantized")
    sizes = {each.config.get_text_config().vocab_size for each in (model, reference)}
    if theirs.get_vocab() != tokenizer.get_vocab() or len(sizes) > 1:
        raise ValueError(f"--against: {against} has another vocabulary than {args.model}")
    return tokenizer, model, reference


def _report(found: quality.Quality) -> None:
    table = new_table("measure", "value", numeric=("value",))
    table.add_row("tokens scored", f"{found.tokens:,}")
    table.add_row("perplexity", f"{found.perplexity:.3f}")
    if math.isnan(found.agreement):
        show(table, "Name the float model with --against for KL divergence and top-1 agreement.")
        return
    table.add_row("perplexity of the float model", f"{found.reference_perplexity:.3f}")
    table.add_row("change", f"{found.perplexity / found.reference_perplexity - 1:+.2%}")
    table.add_row("KL divergence, nats for each token", f"{max(found.divergence, 0):.5f}")
    table.add_row("top-1 agreement", f"{found.agreement:.2%}")
    show(table)
    if found.layer_errors:
        table = new_table("worst layers", "relative error", numeric=("relative error",))
        for name, error in list(found.layer_errors.items())[:_WORST_LAYERS]:
            table.add_row(printable(name), f"{error:.2%}")
        show(table, "To keep a layer float, name it in --skip when you quantize.")
