"""The project's speed and memory targets, each a ratio to a peer."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from genai_ops.bench import gemm_cases, language_model, machine, quantize_cases
from genai_ops.bench.case import NotMeasured, Shape
from genai_ops.bench.cases import CASES
from genai_ops.bench.measure import Row, measure
from genai_ops.bench.timing import Run, race

Job = Callable[[], Row]

_SIDE = 4096
_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LEAST_RATIO_BY_M = {
    "Fp8Linear": {1: 1.8, 4: 1.5, 16: 1.25, 64: 1.05, 512: 0.95},
    "f8f8bf16_rowwise": {1: 1.6, 512: 0.9},
    "bf16bf16bf16": dict.fromkeys((1, 4, 16, 64, 512), 0.95),
    "f8f8bf16_blockwise": dict.fromkeys((1, 16, 512), 0.9),
    "f8f8bf16_groupwise": dict.fromkeys((1, 16, 512), 0.9),
    "i8i8bf16": dict.fromkeys((1, 16, 512), 0.95),
    "quantize_fp8_row": {2048: 2.5},
}
_QUANTIZERS = [op for op in quantize_cases.CASES if op not in ("quantize_fp8_row", "silu_mul")]
_EXPERTS_SHAPE = Shape(48, 1408, 2048)


def _bandwidth(op: str, shape: Shape, threads: int, seconds: float) -> Row:
    """The peer only reads as many bytes as the op must read and write, in torch's fastest way."""
    size = machine.cold_bytes()
    data, vector = torch.ones(size // 16384, 4096), torch.ones(4096)
    readers: dict[str, Run] = {
        "sum": data.sum,
        "mv": lambda: data.mv(vector),
        "amax": lambda: data.amax(dim=1),
    }
    with machine.using_threads(threads):
        case = CASES[op](shape)
        times = race({"ours": case.ours, **readers}, seconds)
    ours = times.pop("ours")
    rate = data.nbytes / min(times.values())
    least = (case.cold_bytes + case.written_bytes) / rate
    return Row(f"{op} {shape}", threads, ours, least, f"memory, {rate / 1e9:.1f} GB/s")


def _quantizer(op: str, threads: int, seconds: float) -> Row:
    """Either of two targets will do. Gives the first that is met, or else the nearer."""
    shape = Shape(_SIDE // 2, _SIDE, _SIDE)
    compiled = replace(measure(op, CASES[op], shape, threads, seconds), target=2.0)
    if compiled.ratio >= 2.0:
        return compiled
    memory = replace(_bandwidth(op, shape, threads, seconds), target=0.7)
    return memory if memory.ratio / 0.7 > compiled.ratio / 2.0 else compiled


def _scaling(seconds: float) -> Row:
    shape = Shape(512, _SIDE, _SIDE)
    case = gemm_cases.fp8_linear(shape)

    def run(threads: int) -> None:
        with machine.using_threads(threads):
            case.ours()

    times = race({"one": partial(run, 1), "two": partial(run, 2)}, seconds)
    return Row(f"Fp8Linear {shape}", 2, times["two"], times["one"], "itself on 1 thread")


def _decoding(threads: int) -> Row:
    tokenizer, model = language_model.load(_MODEL)
    with machine.using_threads(threads):
        results = language_model.generate(
            language_model.in_both_precisions(model), tokenizer, tokens=32, rounds=7
        )
    ours, peer = (1 / results[name].tokens_per_second for name in ("FP8", "BF16"))
    return Row("SmolLM2-360M, one token", threads, ours, peer, "the BF16 model")


def _memory_growth(shape: Shape, threads: int) -> int:
    """How far the first call of a process raises its peak memory, the result included."""
    torch.set_num_threads(threads)
    case = gemm_cases.fp8_linear(shape)
    machine.reset_peak_memory()
    before = machine.peak_memory()
    case.ours()
    return machine.peak_memory() - before


def _scratch(threads: int) -> Row:
    if sys.platform != "linux":
        raise NotMeasured("peak memory is read from Linux's /proc")
    shape = Shape(512, 4 * _SIDE, _SIDE)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(_memory_growth, shape, threads).result()
    return Row(
        f"memory of a call, {shape}", threads, growth, 2 * shape.n * shape.k, "a bf16 weight", "B"
    )


def jobs(thread_counts: list[int], seconds: float) -> Iterator[Job]:
    def aiming_at(target: float, job: Callable[..., Row], *args: object) -> Job:
        return lambda: replace(job(*args), target=target)

    for threads in thread_counts:
        yield aiming_at(0.75, _bandwidth, "Fp8Linear", Shape(1, _SIDE, _SIDE), threads, seconds)
        for op, least_by_m in _LEAST_RATIO_BY_M.items():
            for m, least in least_by_m.items():
                shape = Shape(m, _SIDE, _SIDE)
                yield aiming_at(least, measure, op, CASES[op], shape, threads, seconds)
        for op in _QUANTIZERS:
            yield partial(_quantizer, op, threads, seconds)
        op = "f8f8bf16_rowwise_grouped_stacked"
        yield aiming_at(2.0, measure, op, CASES[op], _EXPERTS_SHAPE, threads, seconds)
        tiny = Shape(1, 64, 64)
        yield aiming_at(0.25, measure, "a call,", gemm_cases.call_overhead, tiny, threads, seconds)
        yield aiming_at(1.6, _decoding, threads)
    yield aiming_at(1.8, _scaling, seconds)
    yield aiming_at(1.0, _scratch, max(thread_counts))
