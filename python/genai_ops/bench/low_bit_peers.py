"""Other libraries' GEMMs of a 4-bit weight, on a CPU. They get groups of 128, their fastest."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench.case import Run
from genai_ops.bench.operands import Operands
from genai_ops.bench.peers import library

PREFIX = "4-bit"


def _unsigned(o: Operands) -> tuple[Tensor, Tensor]:
    """Codes [N, K] from 0 to 15, and scales [Kg, N]."""
    codes, scale = genai_ops.int4_row_quantize(o.w.bf16, math.gcd(o.shape.k, 128))
    return codes + 8, scale


def _torch(o: Operands) -> Run:
    codes, scale = _unsigned(o)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    with_zeros = torch.stack([scale, torch.zeros_like(scale)], -1).bfloat16()
    weights = o.device.rotation(lambda: (packed.clone(), with_zeros.clone()), packed.nbytes)
    gemm, group = torch.ops.aten._weight_int4pack_mm_for_cpu.default, o.shape.k // len(scale)

    def run() -> Tensor:
        weight, scales = next(weights)
        return gemm(o.x.bf16, weight, group, scales)

    return run


def _openvino(precision: str, o: Operands) -> Run:
    """The graph that its weight compression makes. In f32 it quantizes the input to int8."""
    ov, ops = library("openvino", "openvino"), library("openvino.opset13", "openvino")
    (m, n, k), (codes, scale) = o.shape, _unsigned(o)
    packed, core = genai_ops.pack_int4(codes).view(torch.uint8), ov.Core()
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    x, y = o.x.bf16.float(), torch.empty(m, n)

    def request() -> Any:
        stored = ov.Tensor(ov.Type.u4, ov.Shape([n, len(scale), k // len(scale)]))
        stored.data[:] = packed.flatten().numpy()
        eight = ops.convert(ops.constant(8, ov.Type.u4), "f16")
        centred = ops.subtract(ops.convert(ops.constant(stored), "f16"), eight)
        scaled = ops.multiply(centred, ops.constant(scale.T[..., None].half().contiguous().numpy()))
        weight = ops.convert(ops.reshape(scaled, [n, k], False), "f32")
        rows = ops.parameter([-1, k], ov.Type.f32)
        model = ov.Model([ops.matmul(rows, weight, False, True)], [rows])
        made = core.compile_model(model, "CPU", options).create_infer_request()
        made.set_input_tensor(ov.Tensor(x.numpy(), shared_memory=True))
        made.set_output_tensor(ov.Tensor(y.numpy(), shared_memory=True))
        return made

    requests = o.device.rotation(request, packed.nbytes)

    def run(*_kept: Tensor) -> Tensor:
        next(requests).infer(share_outputs=True)
        return y

    return partial(run, x)  # A request reads its input's memory, but does not keep it alive.


def four_bit_peers(o: Operands) -> dict[str, Callable[[], Run]]:
    if o.device.backend != "cpu":
        return {}
    return {
        f"{PREFIX} torch": partial(_torch, o),
        f"{PREFIX} OpenVINO f32": partial(_openvino, "f32", o),
        f"{PREFIX} OpenVINO bf16": partial(_openvino, "bf16", o),
    }
