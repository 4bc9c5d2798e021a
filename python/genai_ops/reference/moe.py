"""A mixture of experts, one expert at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from genai_ops.nn import ExpertWeights
from genai_ops.nn import moe as _moe
from genai_ops.ops.experts import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from genai_ops.reference._layouts import spread_scales
from genai_ops.reference._registry import reference_of
from genai_ops.reference._rounding import cast, quantize_blocks
from genai_ops.reference.gemm import scaled_product
from genai_ops.reference.linear import rounded_to_int8


def _rounded_input(x: Tensor, stack: ExpertWeights, expert: int) -> Tensor:
    weight = stack.of_expert(expert)
    row, order = weight.format, weight.order
    if row.is_mixed and stack.activations == "int8":
        if order is None:
            return rounded_to_int8(x, row.block[1])
        return rounded_to_int8(x[:, order], row.block[1])[:, order.argsort()]
    if not row.quantizes_input:
        return x.bfloat16().double()
    if (fixed := weight.input_scale) is not None:
        return cast(x.float() / fixed, row.activations).double() * fixed
    rule = row.activations, row.multiplies, row.amax_floor
    rows, depth = row.activation_block
    codes, scale = quantize_blocks(x, rows, depth, weight.input_scale_ub, *rule)
    return codes.double() * spread_scales(scale, x, *row.activation_block)


def _product(x: Tensor, stack: Any, bias: Tensor | None, expert: int) -> Tensor:
    if isinstance(stack, ExpertWeights):
        bias = stack.bias if bias is None else bias
        x, w = _rounded_input(x, stack, expert), stack.of_expert(expert).dequantize(torch.float64)
    else:
        x, w = x.bfloat16(), stack[expert]
    return scaled_product(x, w, bias=None if bias is None else bias[expert]).bfloat16()


def _activated(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    alone = activation(gate.double()).bfloat16()
    if up is None:
        return alone
    up = (
        up.float()
        if activation.limit is None
        else up.float().clamp(-activation.limit, activation.limit)
    )
    return (alone * (up + (activation.name == "swiglu"))).bfloat16()


@reference_of(_moe.fused_moe)
def fused_moe(a: Any) -> Tensor:
    is_a_pair = isinstance(a.gate_up, Sequence)
    first = a.gate_up if is_a_pair else [a.gate_up]
    biases = (a.gate_up_bias or (None, None)) if is_a_pair else [a.gate_up_bias]
    is_quantized = isinstance(a.down, ExpertWeights)
    sizes = (
        (a.down.num_experts, a.down.out_features, a.down.in_features)
        if is_quantized
        else a.down.shape
    )
    count, width, inner = sizes
    limit = a.limit or (SWIGLU_LIMIT if a.activation == "swiglu" else None)
    activation = Activation(a.activation, a.alpha or SWIGLU_ALPHA, limit)
    tokens = a.x.shape[:-1].numel()
    x, chosen, weights = (
        each.reshape(tokens, each.shape[-1]) for each in (a.x, a.topk_ids, a.topk_weights)
    )
    indices = (
        list(range(count)) if a.expert_mask is None else a.expert_mask.nonzero()[:, 0].tolist()
    )
    y = x.new_zeros(tokens, width, dtype=torch.float64)
    for place, index in enumerate(indices):
        expert = place if a.expert_mask is None or len(a.expert_mask) != count else index
        token, choice = (chosen == index).nonzero(as_tuple=True)
        if not len(token):
            continue
        weight = weights[token, choice, None].float()
        rows = (x[token] * weight).to(x.dtype) if a.weights_first else x[token]
        products = [_product(rows, *each, expert) for each in zip(first, biases, strict=True)]
        halves = products if is_a_pair else products[0].chunk(1 + (products[0].shape[1] > inner), 1)
        result = _product(_activated(activation, *halves), a.down, a.down_bias, expert).double()
        y.index_add_(0, token, result if a.weights_first else result * weight)
    return y.to(x.dtype).reshape(*a.x.shape[:-1], width)
