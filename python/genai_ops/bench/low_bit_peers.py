"""Other libraries' GEMMs of a quantized weight, on a CPU.

A 4-bit weight has groups of 128, their fastest, and an 8-bit one a scale for each row.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import genai_ops
from genai_ops.bench.case import NotMeasured, Run
from genai_ops.bench.operands import Operands
from genai_ops.bench.peers import library

PREFIX = "4-bit"
_PRECISIONS = ("f32", "bf16")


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


def _openvino(weight: Callable[[Any, Any], Any], size: int, precision: str, o: Operands) -> Run:
    """`weight` builds the graph that OpenVINO's weight compression makes, of `size` bytes.

    With integer weights, the precision f32 lets it quantize the input to int8.
    """
    ov, ops = library("openvino", "openvino"), library("openvino.opset13", "openvino")
    (m, n, k), core = o.shape, ov.Core()
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    x, y = o.x.bf16.float(), torch.empty(m, n)

    def request() -> Any:
        rows = ops.parameter([-1, k], ov.Type.f32)
        product = ops.matmul(rows, ops.convert(weight(ov, ops), "f32"), False, True)
        model = core.compile_model(ov.Model([product], [rows]), "CPU", options)
        made = model.create_infer_request()
        made.set_input_tensor(ov.Tensor(x.numpy(), shared_memory=True))
        made.set_output_tensor(ov.Tensor(y.numpy(), shared_memory=True))
        return made

    requests = o.device.rotation(request, size)

    def run(*_kept: Tensor) -> Tensor:
        next(requests).infer(share_outputs=True)
        return y

    return partial(run, x)  # A request reads its input's memory, but does not keep it alive.


def _openvino_codes(
    kind: str, codes: Tensor, scale: Tensor, zero: int, precision: str, o: Operands
) -> Run:
    """`scale` is [N, 1], or [N, Kg, 1]."""
    _, n, k = o.shape

    def weight(ov: Any, ops: Any) -> Any:
        element = getattr(ov.Type, kind)
        stored = ov.Tensor(element, ov.Shape([*scale.shape[:-1], n * k // scale.numel()]))
        stored.data.flat = codes.view(torch.uint8).numpy()
        values = ops.convert(ops.constant(stored), "f16")
        if zero:
            values = ops.subtract(values, ops.convert(ops.constant(zero, element), "f16"))
        scaled = ops.multiply(values, ops.constant(scale.half().contiguous().numpy()))
        return ops.reshape(scaled, [n, k], False) if scale.dim() == 3 else scaled

    return _openvino(weight, codes.nbytes, precision, o)


def _openvino_int4(precision: str, o: Operands) -> Run:
    codes, scale = _unsigned(o)
    return _openvino_codes("u4", genai_ops.pack_int4(codes), scale.T[..., None], 8, precision, o)


def _in_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale [rows, 1]."""
    scale = x.abs().amax(1, keepdim=True).float() / 127
    return (x / scale).round().to(torch.int8), scale


def _openvino_int8(precision: str, o: Operands) -> Run:
    codes, scale = _in_int8(o.w.bf16)
    return _openvino_codes("u8", codes.view(torch.uint8) ^ 128, scale, 128, precision, o)


def _torch_int8_weights(o: Operands) -> Run:
    if o.shape.k % 16:  # It would read past each row.
        raise NotMeasured(f"K is {o.shape.k}, but must be a multiple of 16")
    codes, scale = _in_int8(o.w.bf16)
    scales = scale.flatten().bfloat16()
    return o.cold(lambda w: torch.ops.aten._weight_int8pack_mm(o.x.bf16, w, scales), codes)


def _torch_int8(o: Operands) -> Run:
    codes, scale = _in_int8(o.w.bf16)

    def product(w: Tensor) -> Tensor:
        x, x_scale = _in_int8(o.x.bf16)
        return (torch._int_mm(x, w.T) * x_scale * scale.T).bfloat16()

    return o.cold(product, codes)


def eight_bit_peers(o: Operands, is_fp8: bool) -> dict[str, Callable[[], Run]]:
    if o.device.backend != "cpu":
        return {}
    if is_fp8:
        fp8 = partial(_openvino_codes, "f8e4m3", o.w.q, o.w.scale[:, None], 0)
        return {f"OpenVINO FP8 in {each}": partial(fp8, each, o) for each in _PRECISIONS}
    return {
        "torch INT8": partial(_torch_int8, o),
        "torch INT8 weights": partial(_torch_int8_weights, o),
    } | {f"OpenVINO INT8 in {each}": partial(_openvino_int8, each, o) for each in _PRECISIONS}


def four_bit_peers(o: Operands) -> dict[str, Callable[[], Run]]:
    if o.device.backend != "cpu":
        return {}
    return {f"{PREFIX} torch": partial(_torch, o)} | {
        f"{PREFIX} OpenVINO {each}": partial(_openvino_int4, each, o) for each in _PRECISIONS
    }
