"""A mixture-of-experts layer: M tokens of width K, on experts whose inner size is N."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count, cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

import genai_ops
from genai_ops.bench.case import Case, NotMeasured, Run, Work, relative_error
from genai_ops.bench.devices import Device
from genai_ops.bench.operands import spread
from genai_ops.explaining.moe_calls import MOE_LAYERS
from genai_ops.nn import ExpertWeights
from genai_ops.ops.experts import PLAIN
from genai_ops.weights.recipes import FORMATS, quantize_weight, why_unfit

EXPERTS, TOP_K = 128, 8
_DISTINCT, _ROUTINGS = 3, 64
_TOLERANCE = 0.1  # An FP8 layer rounds its input, and its activation.


class Layer:
    """Its experts repeat a few that are slow to make, each in memory of its own."""

    def __init__(self, work: Work, device: Device, recipe: str, activations: str | None) -> None:
        (tokens, inner, width), self.device = work.shape, device
        self.experts, self.has_gate = work.groups or EXPERTS, work.has_gate
        self.top_k = work.top_k or min(TOP_K, self.experts)
        if self.top_k > self.experts:
            raise NotMeasured(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        if recipe != PLAIN and (reason := why_unfit(recipe, inner) or why_unfit(recipe, width)):
            raise NotMeasured(reason)
        self.elements = (2 + self.has_gate) * inner * width
        device.require_memory(
            4 * self.experts * self.elements + 16 * tokens * self.top_k * (width + inner)
        )
        self.recipe, self.activations = recipe, activations
        self.activation = "silu" if self.has_gate else "relu2"
        self._distinct = [
            [self._one_weight(n, k) for _ in range(_DISTINCT)]
            for n, k in (*[(inner, width)] * (1 + self.has_gate), (width, inner))
        ]
        self.x = torch.randn(tokens, width, dtype=torch.bfloat16).to(device.torch)
        scores, chosen = torch.rand(tokens, self.experts).topk(self.top_k)
        self.weights = scores.softmax(-1).bfloat16().to(device.torch)
        used, self._chosen = chosen.unique(return_inverse=True)
        self.used = len(used)

    def _one_weight(self, n: int, k: int) -> Any:
        floats = (torch.randn(n, k) * k**-0.5).bfloat16().to(self.device.torch)
        return floats if self.recipe == PLAIN else quantize_weight(self.recipe, floats)

    def _floats(self, projection: int) -> list[Tensor]:
        own = self._distinct[projection]
        return own if self.recipe == PLAIN else [each.dequantize(torch.bfloat16) for each in own]

    def stacks(self) -> tuple[Tensor, Tensor]:
        """In bf16, with the gate's rows first."""
        first = zip(*map(self._floats, range(1 + self.has_gate)), strict=True)
        stacks = [torch.cat(each) for each in first], self._floats(-1)
        gate_up, down = (torch.stack(list(islice(cycle(each), self.experts))) for each in stacks)
        return gate_up, down

    def quantized(self) -> tuple[Any, Any]:
        if self.recipe == PLAIN:
            return self.stacks()
        *first, down = (
            ExpertWeights(self.experts, islice(cycle(each), self.experts))._finished(
                None, self.activations
            )
            for each in self._distinct
        )
        return first if self.has_gate else first[0], down

    def cold(self, make: Callable[[], Callable[..., Tensor]], size: int) -> Run:
        """Each call takes the experts after the last call's. A small layer has copies too."""
        routings = [
            ((self._chosen + turn * self.used) % self.experts).to(self.device.torch)
            for turn in range(min(self.experts, _ROUTINGS))
        ]
        layers = list(islice(self.device.rotation(make, size), self.device.copies(size)))
        turns = count()

        def run() -> Tensor:
            turn, copy = divmod(next(turns), len(layers))
            return layers[copy](self.x, routings[turn % len(routings)], self.weights)

        return run

    def error(self, y: Tensor) -> float:
        """Of a sample of the first call's tokens."""
        tokens = spread(len(self.x), 4)
        x, expected = self.x[tokens].float(), 0.0
        *first, down = (self._floats(each) for each in range(2 + self.has_gate))
        for kind in range(_DISTINCT):
            products = [x @ each[kind].float().T for each in first]
            inner = (
                nn.functional.silu(products[0]) * products[1]
                if self.has_gate
                else products[0].relu().square()
            )
            is_of_it = (self._chosen[tokens] % _DISTINCT == kind).to(x.device)
            share = (self.weights[tokens].float() * is_of_it).sum(1, keepdim=True)
            expected = expected + share * (inner @ down[kind].float().T)
        return relative_error(y[tokens], expected)  # type: ignore[arg-type]

    def fused(self) -> Callable[..., Tensor]:
        gate_up, down = self.quantized()
        return lambda x, *routing: genai_ops.fused_moe(
            x, gate_up, down, *routing, activation=self.activation
        )


def _transformers(layer: Layer, implementation: str, stacks: Callable[[], Any]) -> Run:
    from transformers import NemotronHConfig, Qwen3MoeConfig
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    if implementation == "batched_mm":  # It copies an expert for each of a token's choices.
        layer.device.require_memory(4 * layer.weights.numel() * layer.elements)
    kinds: Any = (
        (Qwen3MoeExperts, Qwen3MoeConfig) if layer.has_gate else (NemotronHExperts, NemotronHConfig)
    )
    size = 2 * layer.experts * layer.elements

    def make() -> nn.Module:
        with torch.device("meta"):
            experts = kinds[0](kinds[1](experts_implementation=implementation))
        own = stacks() if layer.device.copies(size) == 1 else layer.stacks()
        for name, stack in zip(list(experts._parameters), own, strict=True):
            setattr(experts, name, nn.Parameter(stack, requires_grad=False))
        experts.num_experts = layer.experts
        return experts

    return layer.cold(make, size)


def fused_moe(work: Work, device: Device, recipe: str, activations: str | None) -> Case:
    layer = Layer(work, device, recipe, activations)
    bits = 16.0
    if row := FORMATS.get(recipe):
        bits = row.bits + (8 * row.scale.itemsize / row.block[1] if row.is_mixed else 0)
    size, (tokens, _, width) = int(layer.elements * bits / 8), work.shape
    stacks = cache(layer.stacks)
    peers = {
        f"transformers {name} bf16": partial(_transformers, layer, name, stacks)
        for name in ("grouped_mm", "eager", "batched_mm")
    }
    return Case(
        layer.cold(layer.fused, layer.experts * size),
        dict(peers),
        layer.error,
        layer.experts * size,
        layer.used * size + 4 * tokens * width,
        2 * tokens * layer.top_k * layer.elements,
        "int8"
        if activations or recipe == "int8"
        else "fp8"
        if row and row.quantizes_input
        else "float",
        _TOLERANCE,
    )


CASES: dict[str, Callable[[Work, Device], Case]] = {
    name: partial(fused_moe, recipe=recipe, activations=activations)
    for name, (recipe, activations) in MOE_LAYERS.items()
}
