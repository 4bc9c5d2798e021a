"""Cases that are more than one call's time: a decoded token, and a call's memory."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from genai_ops.bench import gemm_cases, language_model, machine
from genai_ops.bench.case import Case, NotMeasured, Run, Work, relative_error
from genai_ops.bench.devices import Device, device_for

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def decoding(work: Work, device: Device) -> Case:
    """One more token for M sequences of K."""
    if device.backend != "cpu":
        raise NotMeasured("decoding is timed only on the CPU")
    tokenizer, model = language_model.load(MODEL)
    batch, _, length = work.shape
    device.require_memory(batch * length * 2**18)
    ids = language_model.sample_tokens(tokenizer, length + 1).expand(batch, -1)
    models = language_model.in_both_precisions(model)

    def stepping(model: Any) -> Run:
        cache = model(ids[:, :-1]).past_key_values

        def step() -> torch.Tensor:
            logits = model(ids[:, -1:], past_key_values=cache).logits
            cache.crop(-1)
            return logits

        return step

    expected, size = stepping(model)(), language_model.weight_bytes(models["FP8"])
    peers = {"the BF16 model": lambda: stepping(model)}
    return Case(
        stepping(models["FP8"]),
        peers,
        lambda logits: relative_error(logits, expected),
        size,
        size,
        tolerance=0.25,
    )


def _memory_growth(work: Work) -> int:
    """How far the first call of a process raises its peak memory, the result included."""
    torch.set_num_threads(work.threads)
    case = gemm_cases.fp8_linear(work, device_for("cpu"))
    machine.reset_peak_memory()
    before = machine.peak_memory()
    case.ours()
    return max(machine.peak_memory() - before, 1)


def memory_of_a_call(work: Work, device: Device) -> Case:
    if sys.platform != "linux" or device.backend != "cpu":
        raise NotMeasured("peak memory is read from Linux's /proc, for the CPU")
    case = gemm_cases.fp8_linear(work, device)
    error = case.error(case.ours())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(_memory_growth, work).result()
    peers = {"a bf16 weight": lambda: lambda: 2 * work.shape.n * work.shape.k}
    return replace(
        case,
        ours=lambda: growth,
        peers=peers,
        error=lambda _: error,
        unit="B",
        unchecked=set(peers),
    )
