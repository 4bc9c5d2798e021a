"""Cases that are more than one call's time: a decoded token, and peak memory."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench import gemm_cases, language_model, machine, moe_cases
from genai_ops.bench.case import Case, NotMeasured, Run, Work, relative_error
from genai_ops.bench.devices import Device, device_for
from genai_ops.checkpoints.quantize import quantize_checkpoint
from genai_ops.runtime.host import release_freed_memory
from genai_ops.weights.recipes import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def decoding(
    work: Work, device: Device, recipe: str = "rowwise", activations: str | None = None
) -> Case:
    """One more token for M sequences of K."""
    if device.backend != "cpu":
        raise NotMeasured("decoding is timed only on the CPU")
    tokenizer, model = language_model.load(MODEL)
    batch, _, length = work.shape
    device.require_memory(batch * length * 2**18)
    ids = language_model.sample_tokens(tokenizer, length + 1).expand(batch, -1)
    quantized = language_model.quantized_copy(model, recipe, activations)

    def stepping(model: Any) -> Run:
        cache = model(ids[:, :-1]).cache

        def step() -> Tensor:
            logits = model(ids[:, -1:], cache=cache).logits
            cache.crop(-1)
            return logits

        return step

    expected, size = stepping(model)(), language_model.weight_bytes(quantized)
    peers = {"the BF16 model": lambda: stepping(model)}
    error = partial(relative_error, expected=expected)
    tolerance = 0.25 if FORMATS[recipe].bits == 8 else 0.5
    return Case(stepping(quantized), peers, error, size, size, tolerance=tolerance)


def _growth(run: Callable[[], object]) -> int:
    machine.reset_peak_memory()
    before = machine.peak_memory()
    run()
    return max(machine.peak_memory() - before, 1)


def _in_a_new_process(device: Device, measure: Callable[[Any], int], argument: object) -> int:
    if sys.platform != "linux" or device.backend != "cpu":
        raise NotMeasured("peak memory is read from Linux's /proc, for the CPU")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, argument).result()


def _in_bytes(growth: int, yardstick: str, size: int, error: float, tolerance: float) -> Case:
    case = Case(lambda: growth, {yardstick: lambda: lambda: size}, lambda _: error, 0, 0)
    return replace(case, tolerance=tolerance, unit="B", unchecked={yardstick})


def _scratch_of_experts(work: Work) -> int:
    torch.set_num_threads(work.threads)
    layer = moe_cases.Layer(work, device_for("cpu"), "rowwise", None)
    run = layer.cold(layer.fused, sys.maxsize)
    release_freed_memory()
    return max(_growth(run) - layer.x.nbytes, 1)


def memory_of_experts(work: Work, device: Device) -> Case:
    """What `fused_moe` takes besides its result, on ten times M tokens and on M."""
    tenfold = replace(work, shape=work.shape._replace(m=10 * work.shape.m))
    more, fewer = (_in_a_new_process(device, _scratch_of_experts, each) for each in (tenfold, work))
    case = moe_cases.fused_moe(work, device, "rowwise", None)
    return _in_bytes(more, "a tenth of the tokens", fewer, case.error(case.ours()), case.tolerance)


def _growth_in_a_call(work: Work) -> int:
    torch.set_num_threads(work.threads)
    return _growth(gemm_cases.fp8_linear(work, device_for("cpu")).ours)


def memory_of_a_call(work: Work, device: Device) -> Case:
    """How far the first call of a process raises its peak memory, the result included."""
    growth = _in_a_new_process(device, _growth_in_a_call, work)
    case = gemm_cases.fp8_linear(work, device)
    size = 2 * work.shape.n * work.shape.k
    return _in_bytes(growth, "a bf16 weight", size, case.error(case.ours()), case.tolerance)


def _against_the_checkpoint(growth: int, folder: str, logits: Tensor, ids: Tensor) -> Case:
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    error = relative_error(genai_ops.load_model(folder)(ids).logits, logits)
    return _in_bytes(growth, "its checkpoint", size, error, 2**-8)


def _growth_in_loading(folder: str) -> int:
    from transformers import LlamaForCausalLM  # noqa: F401  # Its code is no part of the model.

    return _growth(lambda: genai_ops.load_model(folder))


def memory_of_loading(work: Work, device: Device, recipe: str = "rowwise") -> Case:
    tokenizer, model = language_model.load(MODEL)
    ids = language_model.sample_tokens(tokenizer, work.shape.k)
    with tempfile.TemporaryDirectory() as folder:
        genai_ops.save_model(genai_ops.quantize_model(model, recipe), folder)
        growth = _in_a_new_process(device, _growth_in_loading, folder)
        return _against_the_checkpoint(growth, folder, model(ids).logits, ids)


def _growth_in_quantizing(out: str) -> int:
    from transformers import LlamaForCausalLM  # noqa: F401  # Its code is no part of the model.

    return _growth(
        lambda: quantize_checkpoint(MODEL, Path(out), "rowwise", ["lm_head"], lambda *_: None)
    )


def memory_of_quantizing(work: Work, device: Device) -> Case:
    tokenizer, model = language_model.load(MODEL)
    ids = language_model.sample_tokens(tokenizer, work.shape.k)
    with tempfile.TemporaryDirectory() as folder:
        growth = _in_a_new_process(device, _growth_in_quantizing, folder)
        logits = genai_ops.quantize_model(model)(ids).logits
        return _against_the_checkpoint(growth, folder, logits, ids)
