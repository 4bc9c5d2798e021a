"""Run a language model in BF16 and quantized, and compare them."""

import argparse
from contextlib import suppress

import torch

import genai_ops
from genai_ops.bench import language_model
from genai_ops.bench.case import NotMeasured, Work
from genai_ops.bench.cases import default_shapes
from genai_ops.bench.runner import Settings
from genai_ops.cli import bench
from genai_ops.cli.output import Steps, complain, cpu_is_usable, new_table, show
from genai_ops.nn import ALL_RECIPES
from genai_ops.nn.convert import is_quantized
from genai_ops.runtime.extras import require_transformers

_TOKENS, _ROUNDS, _WINDOWS = 48, 3, 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="NAME",
        help="a causal language model on Hugging Face, or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--recipe", choices=ALL_RECIPES, help="for a float model (default: rowwise and int4)"
    )
    parser.add_argument(
        "--accelerate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="fuse the quantized models' blocks",
    )
    parser.add_argument("--quantize-head", action="store_true", help="hold their heads in INT8")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require_transformers("demo")
    if not cpu_is_usable():
        return 2
    try:
        _compare(args.model, args.recipe, args.accelerate, args.quantize_head)
    except language_model.Offline as error:
        show(f"Running the GEMM table alone ({error}).")
    except NotMeasured as error:
        complain(f"--model: {error}")
        return 2
    shapes = default_shapes("Fp8Linear")[:4]
    works = [Work("Fp8Linear", shape, torch.get_num_threads()) for shape in shapes]
    return bench.measure_and_show(works, Settings("cpu", 1, 0.5, ["F.linear", "oneDNN"]), {})


def _compare(name: str, recipe: str | None, accelerates: bool, quantizes_head: bool) -> None:
    show(f"Loading {name}")
    tokenizer, model = language_model.load_as_stored(name, torch.bfloat16)
    if not is_quantized(model):
        models = language_model.in_both_precisions(model, recipe or "rowwise")
        with suppress(NotMeasured):  # Not every model's layers fill INT4's groups.
            models |= {} if recipe else language_model.in_both_precisions(model, "int4")
    elif recipe:
        raise NotMeasured(f"{name} is quantized already, so it takes no --recipe")
    else:
        models = {language_model.precision_of(model): model}
    for each in filter(is_quantized, models.values()):
        if quantizes_head:
            language_model.quantize_head(each)
        if accelerates:
            genai_ops.accelerate(each)
    with Steps("Generating", len(models) * _ROUNDS * _TOKENS) as steps:
        generations = language_model.generate(models, tokenizer, _TOKENS, _ROUNDS, steps.advance)
    for precision, generation in generations.items():
        show(f"\n{precision}: {generation.text}")
    show()
    with Steps("Scoring perplexity", len(models) * _WINDOWS) as steps:
        losses = [
            language_model.window_losses(model, tokenizer, _WINDOWS, steps.advance)
            for model in models.values()
        ]

    first, *others = models
    columns = (*models, *(f"{each} / {first}" for each in others))
    table = new_table("", *columns, numeric=columns)
    measures = {
        "tokens per second": [each.tokens_per_second for each in generations.values()],
        "weight memory, MiB": [language_model.weight_bytes(m) / 2**20 for m in models.values()],
        "perplexity": [language_model.perplexity(each) for each in losses],
    }
    for label, values in measures.items():
        ratios = (f"{each / values[0]:.3f}" for each in values[1:])
        table.add_row(label, *(f"{each:.2f}" for each in values), *ratios)
    show(table)
