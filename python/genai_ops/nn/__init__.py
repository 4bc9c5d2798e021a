"""Modules that run on quantized weights."""

from genai_ops.nn.embedding import TiedEmbedding
from genai_ops.nn.expert_weights import ExpertWeights
from genai_ops.nn.experts import Fp8Experts, QuantizedExperts
from genai_ops.nn.head import QuantizedHead
from genai_ops.nn.linear import Fp8Linear, QuantizedLinear
from genai_ops.weights.recipes import ALL_RECIPES, RECIPES

__all__ = [
    "ALL_RECIPES",
    "RECIPES",
    "ExpertWeights",
    "Fp8Experts",
    "Fp8Linear",
    "QuantizedExperts",
    "QuantizedHead",
    "QuantizedLinear",
    "TiedEmbedding",
]
